"""The fused router, forward and backward. Only the operators and `rule` can be imported without Triton.

B sequences of S tokens, T in all, each choose K of E experts. A warp holds one token's logits at a time, so that no
reduction crosses warps unless E is in the thousands. Only integers are added atomically, so results repeat bit for bit,
and no kernel is specialised on B or S, so a new token count compiles nothing.
"""
