# @package _global_
# A few seconds of training, to check an installation or a set of overrides.
data:
  seq_len: 32
  global_batch: 8
  max_val_tokens: 1024
optim:
  warmup_steps: 2
trainer:
  max_steps: 4
  log_every: 1
