name: sonicmoe # SonicMoE's fused kernels: Hopper or later, bf16
