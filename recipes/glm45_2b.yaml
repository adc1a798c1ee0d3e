# @package _global_
# GLM-4.5's block and routing in a model of 2.3B parameters, for one GPU of 80 GB.
# Set data.path and data.tokenizer. The vocabulary has room for GPT-2's.
defaults:
  - override /moe: glm45
  - override /model: glm45

model:
  vocab_size: 50304
  hidden: 1024
  layers: 12
  expert_width: 384
  dense_layers: 1
  dense_width: 3072
  heads: 16
  kv_heads: 2
data:
  seq_len: 4096
  global_batch: 16
  micro_batch: 4
optim:
  lr: 4.0e-4
  warmup_steps: 100
trainer:
  max_steps: 2000
  checkpoint_every: 1000
  grad_precision: auto
