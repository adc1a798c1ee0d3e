max_steps: 200 # optimizer steps; the last always logs, validates and saves
accelerator: auto # auto, cpu, cuda or npu
devices: 1 # ranks per node
num_nodes: 1 # more than one needs torchrun or Slurm
precision: auto # fp32, or bf16 compute with fp32 master weights; auto is fp32 only on a CPU
log_every: 10 # optimizer steps between logged rows
val_every: 100 # between validations; null for the last step only
checkpoint_every: 100 # between checkpoints; null for the last step only
keep_checkpoints: 2 # the newest so many stay; null keeps all
peak_tflops: null # of one device, for perf/mfu; null knows common GPUs in bf16, and logs none for others
# These two apply to one GPU with backend=triton and AdamW in bf16. Any other run says that it goes without them.
grad_precision: fp32 # of the sum over micro-batches; bf16 saves 2 bytes a parameter, for up to 8 of them
cuda_graph: false # replay each micro-batch as one CUDA graph; not with the global aux loss
