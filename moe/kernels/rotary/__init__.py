"""QK norm and rotary positions in one pass each way. Only `operators` can be imported without Triton.

B sequences of S tokens have N heads of D channels, and D is even. The arithmetic is fp32, and no kernel uses atomics.
"""
