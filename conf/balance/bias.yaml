# A selection bias that moves against the load, and no aux loss.
aux_coeff: 0.0
bias_rate: 1.0e-3
