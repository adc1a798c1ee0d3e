# GLM-4.5's block at a size that two CPU cores train in a minute.
hidden: 128
layers: 3
expert_width: 32
dense_layers: 1
heads: 4
kv_heads: 2
rotary_fraction: 0.5
qk_norm: head
qkv_bias: true
