# @package _global_
# gpt-oss-20b's MoE layer.
defaults:
  - _self_
  - /router: topk_softmax
  - /topk: plain
  - /balance: global_aux

moe:
  num_experts: 32
  activation: gpt_oss_swiglu
  linear_bias: true
router:
  logit_bias: true
topk:
  k: 4
