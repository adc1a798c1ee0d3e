# @package _global_
# recipe=shakespeare, tuned for the lowest loss within the same budget. Set data.path.
# Muon's cost grows with the experts and the steps, and not with the tokens: so half the experts, and twice the batch.
defaults:
  - shakespeare
  - override /optim: muon

moe:
  num_experts: 8
model:
  qk_norm: head
  init_std: 0.04
data:
  seq_len: 128
optim:
  lr: 8.0e-3
  momentum: 0.9
  warmup_steps: 20
  schedule: linear
  min_lr_ratio: 0.02
trainer:
  max_steps: 600
  val_every: 300
  checkpoint_every: 300
