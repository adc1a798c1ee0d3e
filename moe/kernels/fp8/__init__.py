"""Casts to FP8 (E4M3), and a dense product of them. Only `buffers` and the operator can be imported without Triton.

Each operand of a product has one scale for every row, so that none varies along the summed axis and all can be applied
to the finished sums. A scale is the least power of two that brings its row within 448, the largest value of E4M3.
Dividing by it is exact, so `moe.experts.fp8.emulation` arrives at the very same numbers.
"""
