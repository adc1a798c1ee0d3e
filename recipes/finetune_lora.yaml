# @package _global_
# Fine-tune a model on conversations through low-rank adapters. Set init_from and data.path; see docs/finetuning.md.
defaults:
  - override /balance: none # the router is frozen

init_from: ${oc.decode:'???'} # required; a bare ??? would not replace the default null
lora:
  rank: 16
model:
  recompute: true
data:
  path: ${oc.decode:'???'}
  format: chat
  seq_len: 2048
  global_batch: 16
  micro_batch: 1
  val_fraction: 0.05
optim:
  lr: 2.0e-4
  weight_decay: 0.0
  warmup_steps: 20
  schedule: linear
  min_lr_ratio: 0.0
trainer:
  max_steps: 500
  val_every: 50
