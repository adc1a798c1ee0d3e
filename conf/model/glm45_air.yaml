# GLM-4.5-Air's backbone; goes with moe=glm45_air.
vocab_size: 151552
hidden: 4096
layers: 46
expert_width: 1408
dense_layers: 1
dense_width: 10944
heads: 96
kv_heads: 8
head_dim: 128
rotary_fraction: 0.5
rope_theta: 1.0e+6
qkv_bias: true
