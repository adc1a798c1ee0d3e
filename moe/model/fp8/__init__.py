"""A model whose experts and MLPs multiply in FP8. Its parameters are those of any other."""
