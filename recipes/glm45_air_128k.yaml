# @package _global_
# GLM-4.5-Air on sequences of 131,072 tokens, each divided between two of 128 GPUs of 80 GB.
# Set data.path, and init_from to lengthen the context of a model that is trained.
defaults:
  - glm45_air

parallel:
  cp: 2
  # These two hold less, and their waits are short beside a block of this many tokens.
  dispatcher: all_to_all
  prefetch: false
data:
  seq_len: 131072
  global_batch: 128
  micro_batch: 1
optim:
  lr: 2.5e-5
  warmup_steps: 100
trainer:
  num_nodes: 16
  max_steps: 5000
  val_every: 100
  checkpoint_every: 100
