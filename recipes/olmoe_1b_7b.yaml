# @package _global_
# OLMoE-1B-7B on 8 GPUs of 80 GB.
# Set data.path. The vocabulary is the released one, and another tokenizer's may be no larger.
defaults:
  - override /moe: olmoe
  - override /model: olmoe_1b_7b
  - override /parallel: ep

parallel:
  ep: 8
data:
  tokenizer: allenai/OLMoE-1B-7B-0924
  seq_len: 4096
  global_batch: 1024
  micro_batch: 4
optim:
  lr: 4.0e-4
  warmup_steps: 2500
trainer:
  devices: 8
  num_nodes: 1
  max_steps: 100000
  val_every: 1000
  checkpoint_every: 1000
