# Nothing balances the experts. The aux loss and the z-loss are still logged.
aux_coeff: 0.0
z_coeff: 0.0
bias_rate: 0.0
