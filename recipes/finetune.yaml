# @package _global_
# Fine-tune all the weights of a model on conversations. Set init_from and data.path; docs/finetuning.md has the rest.
# It takes 18 bytes a parameter, so `moe plan` with the same overrides helps to choose the layout.
defaults:
  - override /balance: seq_aux

init_from: ${oc.decode:'???'} # required; a bare ??? would not replace the default null
balance:
  aux_coeff: 1.0e-4 # faint, because the router is trained already; a selection bias stays as it was loaded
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
  lr: 1.0e-5
  weight_decay: 0.0
  warmup_steps: 20
  schedule: linear
  min_lr_ratio: 0.0
trainer:
  max_steps: 500
  val_every: 50
