# @package _global_
# OLMoE-1B-7B cut to 6 layers and 2.7B parameters, for one GPU of 80 GB.
# Set data.path and data.tokenizer. The vocabulary is the released one, and the tokenizer's may be no larger.
defaults:
  - override /moe: olmoe
  - override /model: olmoe_1b_7b

model:
  layers: 6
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
