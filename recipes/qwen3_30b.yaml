# @package _global_
# Qwen3-30B-A3B on 16 GPUs of 80 GB.
# Set data.path and data.tokenizer. The vocabulary is the released one, and the tokenizer's may be no larger.
defaults:
  - override /moe: qwen3
  - override /model: qwen3_30b
  - override /parallel: ep

parallel:
  ep: 8
data:
  seq_len: 4096
  global_batch: 1024
  micro_batch: 1
optim:
  lr: 3.0e-4
  warmup_steps: 2000
trainer:
  devices: 8
  num_nodes: 2
  max_steps: 100000
  val_every: 1000
  checkpoint_every: 1000
