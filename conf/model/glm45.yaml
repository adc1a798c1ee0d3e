# GLM-4.5's backbone; goes with moe=glm45.
vocab_size: 151552
hidden: 5120
layers: 92
expert_width: 1536
dense_layers: 3
dense_width: 12288
heads: 96
kv_heads: 8
head_dim: 128
rotary_fraction: 0.5
rope_theta: 1.0e+6
qk_norm: head
qkv_bias: true
