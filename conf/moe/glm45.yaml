# @package _global_
# GLM-4.5's MoE layer.
defaults:
  - _self_
  - /router: sigmoid
  - /topk: plain
  - /balance: bias_seq_aux

moe:
  num_experts: 160
  num_shared: 1
router:
  scale: 2.5
topk:
  k: 8
