# GLM-4.5's block at a size for one GPU.
hidden: 512
layers: 8
expert_width: 128
dense_layers: 1
heads: 8
kv_heads: 2
rotary_fraction: 0.5
qk_norm: head
qkv_bias: true
