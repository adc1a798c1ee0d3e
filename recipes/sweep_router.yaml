# @package _global_
# Which score function? 9 runs of recipe=shakespeare; set data.path.
# With renormalised weights and no selection bias, topk_softmax computes what softmax does.
defaults:
  - shakespeare

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      router: softmax,sigmoid,sqrtsoftplus
      seed: 0,1,2
