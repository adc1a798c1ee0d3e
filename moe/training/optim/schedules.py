"""The built-in schedules: a step after the warm-up -> its learning rate as a share of `optim.lr`.

The config that a schedule receives has `decay_steps` and `cooldown_steps` filled in.
"""

import math
from typing import Any

from moe.registry import register_schedule


def progress(step: int, start: int, end: int) -> float:
    """From 0 at step `start` to 1 at step `end`, and no further."""
    return min(1, max(0, step - start) / max(1, end - start))


def cooldown_start(optim: Any) -> int:
    """The last step at the full rate."""
    return max(optim.decay_steps - optim.cooldown_steps, optim.warmup_steps)


def _above_floor(height: float, optim: Any) -> float:
    return optim.min_lr_ratio + (1 - optim.min_lr_ratio) * height


@register_schedule("cosine")
def cosine(step: int, optim: Any) -> float:
    return _above_floor((1 + math.cos(math.pi * progress(step, optim.warmup_steps, optim.decay_steps))) / 2, optim)


@register_schedule("linear")
def linear(step: int, optim: Any) -> float:
    return _above_floor(1 - progress(step, optim.warmup_steps, optim.decay_steps), optim)


@register_schedule("wsd")
def warmup_stable_decay(step: int, optim: Any) -> float:
    return _above_floor(1 - progress(step, cooldown_start(optim), optim.decay_steps), optim)


@register_schedule("constant")
def constant(step: int, optim: Any) -> float:
    return 1.0
