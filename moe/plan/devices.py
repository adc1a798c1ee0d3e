"""How much memory this machine has for one rank."""

import os
from pathlib import Path

import torch

from moe.config.schema import Config
from moe.training.launch.devices import node_devices, own_device


def rank_memory(config: Config) -> float:
    """Bytes: all of its device's, divided among the ranks that share it. `config` has no `auto` left."""
    device = own_device(config)
    if device.type == "cpu":
        return host_memory() / config.trainer.devices
    return device_memory(device) / node_devices(config).count(device)


def device_memory(device: torch.device) -> int:
    return torch.get_device_module(device).get_device_properties(device).total_memory


def host_memory(root: Path = Path("/")) -> int:
    """The RAM, or the lowest limit of this process's control groups, as a container or Slurm sets them."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = (controllers, "memory.limit_in_bytes") if controllers else ("", "memory.max")  # version 1, or 2
        own = Path(group.lstrip("/"))
        texts = (_read(root / "sys/fs/cgroup" / mount / folder / name).strip() for folder in (own, *own.parents))
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
