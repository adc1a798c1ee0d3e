# @package _global_
# DeepSeek-V3's MoE layer.
defaults:
  - _self_
  - /router: sigmoid
  - /topk: group_limited
  - /balance: bias_seq_aux

moe:
  num_experts: 256
  num_shared: 1
router:
  scale: 2.5
topk:
  k: 8
