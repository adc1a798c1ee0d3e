"""Triton kernels and their operators. They know nothing of modules or config."""
