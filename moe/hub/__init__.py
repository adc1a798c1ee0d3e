"""Hugging Face checkpoints, in and out. Needs safetensors, not transformers."""
