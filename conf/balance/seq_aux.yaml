# An aux loss over each sequence.
aux_coeff: 1.0e-2
scope: sequence
