# @package _global_
# DeepSeek-V3 on 512 GPUs of 80 GB.
# Set data.path. The vocabulary is the released one, and another tokenizer's may be no larger.
defaults:
  - override /moe: deepseek_v3
  - override /model: deepseek_v3
  - override /parallel: ep

model:
  mtp_depth: 1
  recompute: true
parallel:
  pp: 16 # a rank then has room to gather its weights, and reduce their gradients, once a step
  ep: 8
data:
  tokenizer: deepseek-ai/DeepSeek-V3-Base
  seq_len: 4096
  global_batch: 3072
  micro_batch: 1
optim:
  lr: 2.2e-4
  warmup_steps: 2000
trainer:
  devices: 8
  num_nodes: 64
  max_steps: 100000
  val_every: 1000
  checkpoint_every: 1000
