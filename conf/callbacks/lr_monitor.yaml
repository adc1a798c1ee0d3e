lr_monitor: # logs the learning rate of each group of parameters
  _target_: lightning.pytorch.callbacks.LearningRateMonitor
  logging_interval: step
