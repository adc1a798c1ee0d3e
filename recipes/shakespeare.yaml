# @package _global_
# A small MoE for a laptop, within the budget of nanoGPT's CPU recipe: 0.8M active parameters and 1,536,000 tokens.
# Set data.path to Tiny Shakespeare, or to any other megabyte of text.
defaults:
  - override /moe: qwen3
  - override /balance: aux

moe:
  num_experts: 16
topk:
  k: 2
model:
  hidden: 128
  layers: 4
  expert_width: 96
  dense_layers: 0
  rotary_fraction: 1.0
data:
  seq_len: 64
  global_batch: 16
  max_val_tokens: null
optim:
  lr: 3.0e-3
  warmup_steps: 50
trainer:
  max_steps: 1000
  log_every: 20
  val_every: 500
  checkpoint_every: 500
