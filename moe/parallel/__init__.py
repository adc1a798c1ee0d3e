"""Meshes, token dispatchers, the FSDP2 plan and the gradient norm."""
