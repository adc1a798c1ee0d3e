"""The kernels of a training step outside the MoE layer: the loss and the optimizer. Both modules import Triton."""
