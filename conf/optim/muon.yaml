# Muon on the blocks' matrices, and AdamW on the rest. They share the learning rate, its schedule and the decay.
defaults:
  - adamw
  - _self_

name: muon
momentum: 0.95 # optim=muon: Nesterov's
newton_schulz_steps: 5 # optim=muon: iterations that orthogonalise each update
update_rms: 0.2 # optim=muon: of an update, before lr; about AdamW's, so that its learning rates carry over
