"""A model whose experts and wide linear layers multiply in FP8. Its parameters are those of any other."""
