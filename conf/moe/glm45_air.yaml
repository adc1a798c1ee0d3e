# @package _global_
# GLM-4.5-Air's MoE layer.
defaults:
  - _self_
  - /router: sigmoid
  - /topk: plain
  - /balance: bias_seq_aux

moe:
  num_experts: 128
  num_shared: 1
topk:
  k: 8
