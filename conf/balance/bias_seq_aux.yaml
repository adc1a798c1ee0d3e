# The selection bias with a faint sequence aux loss, as GLM-4.5 and DeepSeek-V3 were trained.
aux_coeff: 1.0e-4
scope: sequence
bias_rate: 1.0e-3
