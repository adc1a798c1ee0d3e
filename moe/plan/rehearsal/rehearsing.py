"""Some steps of the real trainer as the fullest rank would take them, on random tokens and with nothing written."""

import contextlib
import logging
import resource
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe.config.schema import Config
from moe.data.corpus import Corpus, Source
from moe.data.sequences import Text
from moe.data.stream import TokenStream
from moe.data.tokenizer import ByteTokenizer
from moe.errors import UserError
from moe.model.decoder import Decoder
from moe.model.flops import peak_tokens_per_second
from moe.plan.dispatch import micro_tokens
from moe.plan.plan import decided, make_plan
from moe.plan.rehearsal.clones import among_clones
from moe.plan.traffic import Traffic
from moe.training.callbacks.stopper import Stopper
from moe.training.data import TokenData
from moe.training.launch.devices import own_device
from moe.training.launch.ranks import TERMINATED
from moe.training.module import LanguageModel
from moe.training.resolve import resolve
from moe.training.strategy import build_trainer

log = logging.getLogger(__name__)

_DOCUMENTS = 4  # in a sequence, on average, where they are masked from each other
_GATE_SHARE = 1e-3  # of a gate's own logits: enough for a gradient, and too little to choose the experts


@dataclass(frozen=True)
class Rehearsal:
    steps: int
    seconds: float
    tokens_per_second: float  # of this rank
    mfu: float | None
    peak_bytes: int  # a device's tensors, or on a CPU the whole process
    traffic: Traffic  # of all the steps


def resolve_alone(config: Config, vocab_size: int) -> Config:
    """As the run would be resolved if each rank had a device like this one."""

    def over(collectives: str, other: Config) -> Config:
        return replace(other, parallel=replace(other.parallel, collectives=collectives))

    def fit(known: Config) -> Config:
        return decided(over(config.parallel.collectives, known), vocab_size)

    return over("gloo", resolve(over("gloo", config), fit))  # with which the ranks are let share a device


def rehearse(config: Config, vocab_size: int, warmup: int, steps: int) -> Rehearsal:
    """Measures `steps` optimizer steps after `warmup` others. `config` is from `resolve_alone`."""
    config = replace(config, trainer=replace(config.trainer, max_steps=warmup + steps))
    device, traffic = own_device(config), Traffic(config.trainer.devices)
    plan = make_plan(config, vocab_size)
    rank = plan.fullest.number * config.trainer.world_size // config.parallel.pp
    data = TokenData(TokenStream(_random_corpus(config, vocab_size), config))
    module, stopper = _Rehearsed(config, vocab_size, warmup, traffic), Stopper(None, lambda: False)
    with among_clones(config.trainer, traffic, rank) if config.layout.sharded else contextlib.nullcontext():
        try:
            build_trainer(config, [stopper]).fit(module, datamodule=data)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"This rank does not fit in its device: {'. '.join(str(error).split('. ')[:3])}.\n"
                "`moe plan` with the same overrides shows where the memory goes, and what would save some."
            ) from error
    if stopper.terminated:
        sys.exit(TERMINATED)
    speed = steps * config.data.global_batch * config.data.seq_len / module.seconds
    peak = peak_tokens_per_second(config, plan.decoder, device)
    own_speed = speed / config.trainer.world_size
    return Rehearsal(steps, module.seconds, own_speed, speed / peak if peak else None, _peak_bytes(device), traffic)


class _Rehearsed(LanguageModel):
    validates = False

    def __init__(self, config: Config, vocab_size: int, warmup: int, traffic: Traffic) -> None:
        super().__init__(config, vocab_size)
        self._warmup, self._traffic = warmup, traffic
        self._started, self.seconds = 0.0, 0.0

    def on_train_start(self) -> None:
        route_at_random(self.decoder, self.config, self.device)

    def on_train_batch_start(self, *_: Any) -> None:
        if self.global_step == self._warmup:
            self._traffic.clear()
            self._started = self._now()

    def on_train_batch_end(self, *_: Any) -> None:
        last = self.config.trainer.max_steps
        if self.global_step == last:
            self.seconds = self._now() - self._started
        super().on_train_batch_end()
        log.info(f"Step {self.global_step} of {last}{', to warm up' if self.global_step <= self._warmup else ''}.")

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize(self.device)
        return time.perf_counter()


def route_at_random(decoder: Decoder, config: Config, device: torch.device) -> None:
    """An untrained gate crowds a few experts, and a cloned one has equal rows."""
    drawn = torch.randn(micro_tokens(config), config.moe.num_experts, device=device)

    def at_random(gate: Any, inputs: Any, logits: Tensor) -> Tensor:
        return torch.add(drawn, logits, alpha=_GATE_SHARE)

    for layer in decoder.moe_layers():
        layer.router.gate.register_forward_hook(at_random)


def _random_corpus(config: Config, vocab_size: int) -> Corpus:
    """With the sequences of one step. Token 0 ends a document."""
    data, random = config.data, np.random.default_rng(config.seed)
    tokens = random.integers(vocab_size, size=data.global_batch * data.seq_len + 1, dtype=np.uint32)
    if masked := data.document_mask or data.has_chats:
        tokens[random.random(len(tokens)) < _DOCUMENTS / data.seq_len] = 0
    text = Text(tokens, data.seq_len, 0 if masked else None)
    return Corpus([Source(None, 1, text, text, "")], ByteTokenizer())


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return torch.get_device_module(device).max_memory_allocated(device)
