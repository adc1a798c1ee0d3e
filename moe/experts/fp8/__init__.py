"""What the FP8 products of experts and of dense layers share: their emulation, and weights that are cast once."""
