name: triton # our own fused kernels: Ampere or later
