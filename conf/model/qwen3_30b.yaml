# Qwen3-30B-A3B's backbone; goes with moe=qwen3.
vocab_size: 151936
hidden: 2048
layers: 48
expert_width: 768
heads: 32
kv_heads: 4
head_dim: 128
rope_theta: 1.0e+6
qk_norm: head
norm_eps: 1.0e-6
