"""The kernels of a training step outside the MoE layer: the loss and the optimizers. Every module imports Triton."""
