# @package _global_
# How strong should the aux loss be? 12 runs of recipe=shakespeare; set data.path.
defaults:
  - shakespeare

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      balance: aux
      balance.aux_coeff: 0,0.001,0.01,0.1
      seed: 0,1,2
