"""SonicMoE's fused kernels, for Hopper and later."""
