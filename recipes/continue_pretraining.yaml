# @package _global_
# Go on training a checkpoint, which brings its architecture and tokenizer. Set init_from and data.path.
# `moe plan` with the same overrides helps to choose the layout.
defaults:
  - override /balance: seq_aux

init_from: ${oc.decode:'???'} # required; a bare ??? would not replace the default null
balance:
  aux_coeff: 1.0e-4 # faint, because the router is trained already; a selection bias stays as it was loaded
data:
  seq_len: 4096
  global_batch: 64
  micro_batch: 1
optim:
  lr: 2.0e-5
  warmup_steps: 100 # the optimizer's moments start from zero
trainer:
  max_steps: 1000
