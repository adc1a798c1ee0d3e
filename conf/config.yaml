# Keys, with the values they have unless a group or a recipe sets them. Those of data, optim and trainer are in their
# folders. Later entries of `defaults` win over earlier ones; docs/configuration.md says how the command line does.
defaults:
  - _self_
  - moe: glm45 # also picks the family's router, topk and balance
  - model: tiny
  - backend: auto
  - parallel: single
  - data: stdlib
  - optim: adamw
  - trainer: default
  - logger: wandb
  - callbacks: null
  - debug: null
  - recipe: null
  - override hydra/help: moe
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0 # initial weights and the order of the data
resume: null # a run's folder, a checkpoint, or auto, which starts or continues the run in hydra.run.dir
init_from: null # architecture, weights and tokenizer to start from: a Hub id, a Hugging Face folder or a run
plugins: [] # Python files and modules that register parts of your own; see docs/extending.md
callbacks: {} # Lightning callbacks: +callbacks.NAME._target_=MODULE.CLASS, with its arguments beside it

moe:
  num_experts: ??? # routed experts per layer
  num_shared: 0 # experts that see every token
  shared_width: null # their inner width, all together; null is num_shared x model.expert_width
  shared_gate: false # a learned sigmoid weighs their output for each token
  activation: swiglu # swiglu, geglu, reglu, clamped_swiglu or gpt_oss_swiglu
  activation_limit: null # where the two clamped forms clamp; null is 10 and 7
  linear_bias: false # biases on the experts' two projections
  capacity_factor: null # an expert takes at most this times an even share of a micro-batch's slots; null drops none
  drop_by: score # a full expert keeps the highest weights (score) or the earliest tokens (position)
  pad_to_capacity: false # size buffers and messages by the capacity, so that no shape depends on the routing
  hash_layers: 0 # the first so many MoE layers choose their experts by a fixed table of token ids

router:
  score: ??? # softmax, topk_softmax, sigmoid, sqrtsoftplus, or a plug-in's
  renormalize: true # make each token's k weights sum to 1
  scale: 1.0 # then multiply them by this
  logit_bias: false # a learned bias on the gate's logits

topk:
  k: ??? # experts per token
  groups: 1 # equal groups of consecutive experts
  keep_groups: 1 # a token chooses within this many of them
  group_score_top: 2 # a group scores the sum of its best so many experts
  selection: topk # the k best within the kept groups, or a plug-in's rule

balance:
  aux_coeff: 0.0 # times the aux loss summed over layers
  scope: global # tokens that are balanced together: micro_batch, sequence or global
  global_counts: exact # scope=global under accumulation: exact (an extra forward pass) or running (an estimate)
  z_coeff: 0.0 # times the z-loss summed over layers
  bias_rate: 0.0 # how far the selection bias moves per optimizer step; for bias_rule=quantile, the share of the way
  bias_rule: sign # sign (of each expert's lack of load), quantile (to where the load is even), or a plug-in's rule
  mtp_coeff: 0.3 # times the loss of multi-token prediction, if model.mtp_depth is above 0
  losses: {} # plug-in losses and their coefficients: +balance.losses.NAME=0.01
  schedule: {} # factors by step, on any of those strengths or a loss: +balance.schedule.bias_rate=[[900,1],[901,0]]

model:
  vocab_size: null # null is the tokenizer's
  hidden: ??? # width of the residual stream
  layers: ??? # decoder blocks
  expert_width: ??? # inner width of one expert
  dense_layers: 0 # the first so many blocks have a dense MLP
  dense_width: null # their inner width; null is 3 x hidden
  moe_every: 1 # only every so many-th block has an MoE layer; the others are dense too
  dense: false # a baseline: each MoE layer becomes one MLP, as wide as the experts that a token would use
  mtp_depth: 0 # multi-token prediction: extra blocks, each of which predicts one token further ahead
  heads: ??? # query heads
  kv_heads: null # key and value heads; null is heads
  head_dim: null # null is hidden / heads
  rotary_fraction: 1.0 # share of each head that is rotated
  rotary_dim: null # or that many channels
  rope_theta: 10000.0 # base of the rotary frequencies
  max_positions: null # the context length that an export declares; at least data.seq_len
  yarn_factor: null # YaRN stretches the context this many times; null is no YaRN
  yarn_positions: 4096 # the context before stretching
  yarn_beta_fast: 32.0 # channels that turn more often than this within it stay as they are
  yarn_beta_slow: 1.0 # those that turn less often than this are slowed in full
  yarn_mscale: 0.0 # DeepSeek's attention gain on the rotated channels; 0 is YaRN's own
  yarn_mscale_all_dim: 0.0 # and on all channels
  yarn_ramp: rounded # where slowing starts and ends: at whole channels (rounded), exact, or as in llama3
  kv_rank: null # width of the key-value latent; null is ordinary attention
  q_rank: null # latent attention: width of the query latent; null has none
  value_dim: null # latent attention: size of a value head; null is head_dim
  rotary_interleaved: false # latent attention: neighbouring channels rotate together
  qk_norm: none # RMS norm on queries and keys: none, head or projection
  qkv_bias: false # biases on the query, key and value projections
  output_bias: false # and on the output projection
  attention_sinks: false # each head has a learned logit that takes attention and adds nothing
  sliding_window: null # a token attends to the last so many, itself included; null is all
  sliding_layers: null # the blocks that have that window, counted from 0; null is all
  attention_scale: null # times the attention's logits; null is 1 / sqrt(head_dim)
  embedding_scale: 1.0 # times the embeddings
  residual_scale: 1.0 # times what attention and each MLP add to the residual stream
  logit_scale: 1.0 # times the model's logits
  tie_embeddings: false # the head uses the embedding's matrix
  norm_eps: 1.0e-5 # of every RMS norm
  init_std: 0.02 # standard deviation of the initial matrices
  recompute: false # save memory by running this again in backward: each block (true), or its attention or its mlp
  compile: false # torch.compile each block

lora:
  rank: null # of the adapters that train in place of the weights; null is no LoRA. See docs/finetuning.md
  alpha: 32.0 # an adapter adds alpha / rank times the product of its two factors
  roles: [attention, dense_mlp, experts, shared_experts] # whose matrices get adapters
  unfreeze: [] # other roles, which train in full: lora.unfreeze=router

backend:
  name: ??? # auto, reference, grouped_mm, triton, sonicmoe, npu, or a plug-in's
  permute_fusion: auto # backend=npu: auto, true or false
  gate: matmul # backend=npu: matmul, or pypto for our PyPTO kernel
  attention: auto # sdpa is PyTorch's; flash is the package flash-attn-4, which auto takes where it is installed and faster

parallel:
  fsdp: true # false leaves a lone device unsharded; several ranks always shard
  replicate: 1 # copies of the sharded model; null is one per node, or 2 on one node
  ep: 1 # ranks that divide the experts among them; null is all the ranks of a copy
  cp: 1 # context parallelism: ranks that divide each sequence among them
  pp: 1 # pipeline parallelism: groups of ranks that divide the blocks among them
  pp_interleave: 1 # stages that each such group runs; 1 is the schedule 1F1B, and more is interleaved 1F1B
  pp_layers: null # the number of blocks in each stage, as [3,4,4,2]; null divides them by cost
  dispatcher: auto # how tokens reach their experts: all_to_all, all_gather, or auto for all_gather where it pays
  chunks: 1 # parts in which a micro-batch's tokens travel, so that one does while the experts compute on another
  prefetch: true # gather the next block's weights while this one computes
  keep_unsharded: auto # for a whole step: none, weights, all (gradients too), or auto for as much as fits
  max_load: null # all_gather: expert buffers hold this many even shares; a step that overflows them is run again
  collectives: auto # auto (NCCL on GPUs, hccl on NPUs, gloo on CPUs) or gloo, which lets ranks share a GPU
  timeout: "00:30:00" # several ranks: the longest that a step may take before the run counts as hung; or seconds

logger:
  name: none # wandb, csv, tensorboard, none, or a list of them
  project: null # wandb's; null is $WANDB_PROJECT, or moe-recipes
  entity: null # wandb's team; null is your default
  run_name: null # null names the run after its overrides
  tags: [] # to filter runs by in wandb
  notes: null # a longer description of the run in wandb

debug:
  profile_steps: null # trace so many steps, and print where their time goes
  profile_after: 5 # steps that compile and warm up first; fewer if the run is too short
  detect_anomaly: false # stop at the first operation whose gradient is NaN, and name it; slow

hydra:
  output_subdir: null # run.json holds the config; Hydra would overwrite an earlier run's before we could refuse
  job:
    chdir: false
  run:
    dir: ${moe.run_folder:${oc.select:resume,null},outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
