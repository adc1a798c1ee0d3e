"""Causal attention within packed documents, which visits only the tiles that some query may see.

The bounds are a tensor with an entry per token, so a CUDA graph repeats it for any number of documents.
"""
