# Each step sets the selection bias to where it would have evened out that step's load, as in Kimi K3. No aux loss.
aux_coeff: 0.0
bias_rule: quantile
bias_rate: 1.0
