# The k best within the best groups, which bounds the ranks that a token visits.
groups: 8
keep_groups: 4
