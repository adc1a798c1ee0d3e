# @package _global_
# Mixtral-8x7B's MoE layer.
defaults:
  - _self_
  - /router: softmax
  - /topk: plain
  - /balance: aux

moe:
  num_experts: 8
topk:
  k: 2
