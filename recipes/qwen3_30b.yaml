# @package _global_
# Qwen3-30B-A3B on 16 GPUs of 80 GB.
# Set data.path. The vocabulary is the released one, and another tokenizer's may be no larger.
defaults:
  - override /moe: qwen3
  - override /model: qwen3_30b
  - override /parallel: ep

balance:
  global_counts: running # exact counts would take a second forward pass
model:
  recompute: attention # which leaves room for all_gather's buffers, and so for the graph
parallel:
  ep: 8
data:
  tokenizer: Qwen/Qwen3-30B-A3B-Base
  seq_len: 4096
  global_batch: 1024
  micro_batch: 1
optim:
  lr: 3.0e-4
  warmup_steps: 2000
trainer:
  devices: 8
  num_nodes: 2
  cuda_graph: true
  max_steps: 100000
  val_every: 1000
  checkpoint_every: 1000
