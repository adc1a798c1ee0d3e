"""The experts' FP8 products on Hopper, in Gluon: the dialect of Triton that leaves layouts and barriers to the kernel.

Plain Triton can neither give warps different roles there, nor hand the tensor cores an FP8 operand transposed. Gluon
has no interpreter and is marked experimental, so these modules are imported only when they first run.
"""
