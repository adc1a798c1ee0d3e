# Muon on the blocks' matrices, and AdamW on the rest. They share the learning rate, its schedule and the decay.
defaults:
  - adamw
  - _self_

name: muon
momentum: 0.95 # Nesterov's
newton_schulz_steps: 5 # iterations that orthogonalise each update
update_rms: 0.2 # of an update, before lr; about AdamW's, so that its learning rates carry over
