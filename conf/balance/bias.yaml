# A selection bias that moves against the load, and no aux loss.
bias_rate: 1.0e-3
