# Mixtral-8x7B's backbone; goes with moe=mixtral.
vocab_size: 32000
hidden: 4096
layers: 32
expert_width: 14336
heads: 32
kv_heads: 8
rope_theta: 1.0e+6
