early_stopping: # ends the run when val/loss has stopped falling
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/loss
  patience: 3 # validations without a new lowest value
  min_delta: 0.0
