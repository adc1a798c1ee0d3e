"""One checkpoint: PyTorch's distributed checkpoint of tensors, and a manifest with checksums. See docs/checkpoints.md.

Every rank calls each function together.
"""

from moe.runs.checkpoint.loading import TensorReader, load_checkpoint, open_checkpoint, verify_checkpoint
from moe.runs.checkpoint.saving import BackgroundSaver, save_checkpoint
from moe.runs.manifest import Progress

__all__ = [
    "BackgroundSaver",
    "Progress",
    "TensorReader",
    "load_checkpoint",
    "open_checkpoint",
    "save_checkpoint",
    "verify_checkpoint",
]
