# @package _global_
# DeepSeek-V4-Flash's MoE layer, with V3's balance. Add moe.hash_layers=3 for the hash routing of its first layers.
defaults:
  - _self_
  - /router: sqrtsoftplus
  - /topk: plain
  - /balance: bias_seq_aux

moe:
  num_experts: 256
  num_shared: 1
  activation: clamped_swiglu
router:
  scale: 1.5
topk:
  k: 6
