# An aux loss over the global batch.
aux_coeff: 1.0e-3
scope: global
