"""Fused routed experts, forward and backward. `buffers`, `tiling` and the operators import without Triton.

T tokens of width H go to K of E experts of width I. A slot is one of those T * K choices, and a row is a slot's place
once the slots are sorted by expert; there are at most R. Each sum has one order, so results repeat bit for bit. No
kernel is specialised on T or R, so a new token count compiles nothing. The products are specialised on H and I: with
those known, their inner loops need far less address arithmetic.
"""
