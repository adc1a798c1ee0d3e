"""The Lightning module and what runs it: launcher, strategy, optimizer, checkpoints and metrics."""
