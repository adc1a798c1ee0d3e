# @package _global_
# GLM-4.5, with Muon, on 256 GPUs of 80 GB.
# Set data.path. The vocabulary is the released one, and another tokenizer's may be no larger.
defaults:
  - override /moe: glm45
  - override /model: glm45
  - override /parallel: ep
  - override /optim: muon

model:
  mtp_depth: 1
  recompute: true
parallel:
  pp: 16 # a rank then has room to gather its weights, and reduce their gradients, once a step
  ep: 8
data:
  tokenizer: zai-org/GLM-4.5-Base
  seq_len: 4096
  global_batch: 4096
  micro_batch: 1
optim:
  lr: 2.5e-4
  warmup_steps: 2000
trainer:
  devices: 8
  num_nodes: 32
  max_steps: 100000
  val_every: 1000
  checkpoint_every: 1000
