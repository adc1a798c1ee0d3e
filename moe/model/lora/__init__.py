"""Low-rank adapters (LoRA): a frozen matrix W [out, in] acts as W + scale * B @ A, with A [r, in] and B [out, r].

Each routed expert has its own pair. The matrices keep their names, and their factors add `_lora_a` and `_lora_b`.
"""
