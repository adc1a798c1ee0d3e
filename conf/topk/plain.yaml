# The k best of all experts.
groups: 1
keep_groups: 1
