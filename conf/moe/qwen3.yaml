# @package _global_
# Qwen3-30B-A3B's MoE layer.
defaults:
  - _self_
  - /router: softmax
  - /topk: plain
  - /balance: global_aux

moe:
  num_experts: 128
topk:
  k: 8
