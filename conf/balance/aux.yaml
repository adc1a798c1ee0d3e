# An aux loss over each micro-batch.
aux_coeff: 1.0e-2
scope: micro_batch
