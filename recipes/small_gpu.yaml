# @package _global_
# GLM-4.5's routing in a model of about 230M parameters, 21M of them active, for one GPU.
defaults:
  - override /model: small

data:
  seq_len: 1024
  global_batch: 16
optim:
  lr: 1.0e-3
  warmup_steps: 50
trainer:
  max_steps: 500
