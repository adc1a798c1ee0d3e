"""One small step of the real trainer, against one process in fp32: `moe verify`."""
