"""Entry points in the style of other libraries."""
