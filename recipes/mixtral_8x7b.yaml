# @package _global_
# Mixtral-8x7B on 32 GPUs of 80 GB.
# Set data.path. The vocabulary is the released one, and another tokenizer's may be no larger.
defaults:
  - override /moe: mixtral
  - override /model: mixtral_8x7b
  - override /parallel: ep

parallel:
  ep: 8
data:
  tokenizer: mistralai/Mixtral-8x7B-v0.1
  seq_len: 4096
  global_batch: 1024
  micro_batch: 1
optim:
  lr: 3.0e-4
  warmup_steps: 2000
trainer:
  devices: 8
  num_nodes: 4
  max_steps: 100000
  val_every: 1000
  checkpoint_every: 1000
