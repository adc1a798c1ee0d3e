# OLMoE-1B-7B's backbone; goes with moe=olmoe.
vocab_size: 50304
hidden: 2048
layers: 16
expert_width: 1024
heads: 16
qk_norm: projection
