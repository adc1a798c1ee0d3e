# @package _global_
# Which way of balancing costs the least loss? 18 runs of recipe=shakespeare; set data.path.
defaults:
  - shakespeare

data:
  micro_batch: 4 # with the whole batch in one pass, aux and global_aux would balance the same tokens

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      balance: none,aux,seq_aux,global_aux,bias,quantile
      seed: 0,1,2
