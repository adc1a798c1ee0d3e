"""The kernels of a training step outside the MoE layer: norms, the loss and the optimizers. All import Triton."""
