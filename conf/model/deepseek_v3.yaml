# DeepSeek-V3's backbone; goes with moe=deepseek_v3.
vocab_size: 129280
hidden: 7168
layers: 61
expert_width: 2048
dense_layers: 3
dense_width: 18432
heads: 128
head_dim: 192
rotary_dim: 64
rotary_interleaved: true
q_rank: 1536
kv_rank: 512
value_dim: 128
yarn_factor: 40.0
yarn_mscale: 1.0
yarn_mscale_all_dim: 1.0
norm_eps: 1.0e-6
