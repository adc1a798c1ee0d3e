# @package _global_
# What does a group limit cost? 9 runs of recipe=shakespeare; set data.path.
defaults:
  - shakespeare

topk:
  k: 4 # with k=2, keeping two groups would hardly be a limit
  groups: 4
model:
  expert_width: 48 # so that as many parameters are active

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      topk.keep_groups: 1,2,4
      seed: 0,1,2
