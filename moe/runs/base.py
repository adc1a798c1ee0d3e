"""The base of a LoRA run: the model that its checkpoints leave out, and name by its content."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from moe.config.model import Architecture
from moe.errors import UserError
from moe.model.decoder import stored_tensors
from moe.model.weights import WeightSource
from moe.parallel.collectives import on_every_rank, rank, world_size

PLACES = "MOE_LORA_BASE"
_BLOCK = 1 << 24  # bytes that one thread hashes; part of the stored format

Base = dict[str, str]  # its `location` and its `sha256`


def content_hash(weights: WeightSource, architecture: Architecture) -> str:
    """Of the tensors' values, so that it does not depend on how files divide them. The ranks share the work."""
    tensors = stored_tensors(architecture, True)

    def hash_share() -> dict[str, list[str]]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            names = sorted(tensors)[rank() :: world_size()]
            return {name: _hashes(weights.read(name, (slice(None),) * tensors[name].ndim), pool) for name in names}

    hashes = {name: each for share in on_every_rank(hash_share) for name, each in share.items()}
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def _hashes(tensor: Tensor, pool: ThreadPoolExecutor) -> list[str]:
    # A copy that was widened from bf16 is the same model. transformers widens selection biases whenever it saves.
    if tensor.dtype == torch.float32 and torch.equal(narrow := tensor.bfloat16(), tensor):
        tensor = narrow
    blocks = tensor.contiguous().flatten().view(torch.uint8).split(_BLOCK)
    return list(pool.map(lambda block: hashlib.sha256(block.numpy().data).hexdigest(), blocks))


def find_base(base: Base, checkpoint: Path, open_base: Callable[[str], tuple[WeightSource, Base]]) -> WeightSource:
    """At the first place that has its content: those that the user names, and then where it was."""
    problems = []
    for place in dict.fromkeys(filter(None, [*os.environ.get(PLACES, "").split(os.pathsep), base["location"]])):
        try:
            weights, found = open_base(place)
        except UserError as error:
            problems.append(str(error).splitlines()[0])
            continue
        if found["sha256"] == base["sha256"]:
            return weights
        problems.append(f"{place} has other weights than the adapters were trained on.")
    problem = f"{checkpoint} holds LoRA adapters, and their base {base['location']} cannot be used:"
    remedy = f"Put that model back, or say where it is now with {PLACES}=FOLDER before the command."
    raise UserError("\n  ".join([problem, *problems]) + f"\n{remedy}")
