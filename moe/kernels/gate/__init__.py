"""The gate's products on tensor cores, to about 3e-6. Only `operators` can be imported without Triton.

T tokens of width H give logits for E experts. The hidden states are bf16, and so exact as they are. The fp32 operand,
which is the weight or the logits' gradient, becomes two bf16 terms: `high` is its rounding and `low` the rounding of
what is left. No kernel uses atomics or is specialised on T.
"""
