# @package _global_
# OLMoE-1B-7B's MoE layer.
defaults:
  - _self_
  - /router: softmax
  - /topk: plain
  - /balance: aux

moe:
  num_experts: 64
router:
  renormalize: false
topk:
  k: 8
balance:
  z_coeff: 1.0e-3
