# @package _global_
# GLM-4.5-Air, with Muon, on 64 GPUs of 80 GB.
# Set data.path. The vocabulary is the released one, and another tokenizer's may be no larger.
defaults:
  - override /moe: glm45_air
  - override /model: glm45_air
  - override /parallel: ep
  - override /optim: muon

model:
  mtp_depth: 1
  recompute: true
parallel:
  ep: 8
data:
  tokenizer: zai-org/GLM-4.5-Air-Base
  seq_len: 4096
  global_batch: 4096
  micro_batch: 8 # the weights are gathered for each
optim:
  lr: 2.5e-4
  warmup_steps: 2000
trainer:
  devices: 8
  num_nodes: 8
  max_steps: 100000
  val_every: 1000
  checkpoint_every: 1000
