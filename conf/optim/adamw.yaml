name: adamw # the optimizer
lr: 3.0e-3 # peak learning rate
betas: [0.9, 0.95] # decay of the two moments
eps: 1.0e-8 # added to the root of the second moment
weight_decay: 0.1 # on matrices; not on norms, biases or the embedding
clip_norm: 1.0 # largest gradient norm; null does not clip
warmup_steps: 20 # linear rise to lr
schedule: cosine # after the warm-up: cosine, linear, wsd (constant, then a linear cooldown), constant, or a plug-in's
cooldown_steps: null # wsd: the length of the cooldown; null is a fifth of the steps
decay_steps: null # the step at which the decay or the cooldown ends; null is trainer.max_steps
min_lr_ratio: 0.1 # where it ends, as a share of lr
lr_scale: {} # factors on lr by role: +optim.lr_scale.router=0.1
freeze: [] # roles that do not train: embedding, attention, norm, dense_mlp, router, experts, shared_experts, head
