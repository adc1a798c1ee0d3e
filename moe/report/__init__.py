"""A sweep's folders as a table, figures and a page. Nothing here imports torch, so that `moe report` starts quickly."""
