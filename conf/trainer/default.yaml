max_steps: 200 # optimizer steps; the last always logs, validates and saves
max_time: null # HH:MM:SS of training, resumes included, after which the run validates, saves and is finished
accelerator: auto # auto, cpu, cuda (or gpu) or npu
devices: 1 # ranks per node; auto is one for each GPU or NPU
num_nodes: 1 # more than one needs torchrun or Slurm
precision: auto # fp32, bf16 or fp8 compute, always with fp32 master weights; auto is fp32 on a CPU, else bf16
fp8_min_width: 1024 # precision=fp8: an MLP's or attention's layer stays in bf16 if either of its widths is below this
fp8_attention_projections: false # precision=fp8: attention's linear layers are cast too, if they have no bias
log_every: 10 # optimizer steps between logged rows
val_every: 100 # between validations; null for the last step only
checkpoint: full # what a checkpoint holds: full, weights (a third of the size, but no resume) or none
checkpoint_every: 100 # between checkpoints; null for the last step only
keep_checkpoints: 2 # the newest so many stay; null keeps all
keep_best: false # also save at each new lowest val/loss, and keep that checkpoint
peak_tflops: null # of one device, for perf/mfu; null knows common GPUs in bf16, and logs none for others
check_memory: true # refuse a run that plainly cannot fit, by `moe plan`'s estimate; false tries anyway
grad_precision: fp32 # of the sum over micro-batches. bf16 saves 2 bytes a parameter, and auto takes it where it can be had
cuda_graph: auto # record a micro-batch once as a CUDA graph, and repeat it; auto does so wherever that is safe
