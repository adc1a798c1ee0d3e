"""One small step of a user's routing, backend and layout, against one process in fp32 with the reference backend."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe.config.layout import ParallelConfig
from moe.config.schema import BackendConfig, Config
from moe.data.corpus import BYTE_VOCABULARY, Corpus
from moe.data.stream import TokenStream
from moe.experts.weights import to_local
from moe.model.initialization import shard_offsets
from moe.parallel.collectives import gather_from_ranks, rank
from moe.training.hardware import settle_backend
from moe.training.module import LanguageModel
from moe.training.strategy import build_trainer

# By relative norm. bf16 rounds at 4e-3, and a gradient has been through some dozens of roundings.
TOLERANCES = {"fp32": 1e-5, "bf16": 3e-2}
# The share of slots that may go to another expert than in the reference, since rounding turns near-ties.
REROUTED_TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2}

_KINDS = {
    r"\.router\.": "gate",
    r"\.experts\.gate_up": "experts, gate and up",
    r"\.experts\.down": "experts, down",
    r"\.shared_experts\.": "shared experts",
    r"norm\.": "norms",
    r"\.self_attn\.": "attention",
    r"\.mlp\.": "dense MLP",
    r"embed_tokens": "embedding",
    r"lm_head": "head",
}


@dataclass
class Trace:
    """Of one optimizer step, over all ranks, on the CPU."""

    metrics: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)  # raw: before clipping and the optimizer
    bias_updates: Tensor = field(default_factory=torch.Tensor)  # [L, E]
    choices: dict[tuple[int, ...], Tensor] = field(default_factory=dict)  # a sequence -> its expert ids [L, S, K]
    rerouted: float = 0.0


@dataclass(frozen=True)
class Finding:
    what: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # NaN fails


def shrink(config: Config) -> Config:
    """Keeps the routing, the balance, the backend, the layout and the kind of block; two micro-batches per rank."""
    model, dense = config.model, min(config.model.dense_layers, 1)
    sizes: dict[str, Any] = {"hidden": 128, "expert_width": 32, "layers": dense + 2, "dense_layers": dense}
    heads: dict[str, Any] = {"heads": 4, "kv_heads": 4 if model.num_kv_heads == model.heads else 2, "head_dim": 32}
    rotary = 1.0 if model.rotary_fraction == 1 else 0.5
    return replace(
        config,
        model=replace(
            model, **sizes, **heads, rotary_fraction=rotary, vocab_size=None, dense_width=None, init_std=0.02
        ),
        data=replace(config.data, seq_len=32, micro_batch=2, global_batch=4 * config.trainer.world_size),
        balance=replace(config.balance, global_counts="exact"),  # the running estimate differs by layout, by design
    )


def trace_small_step(config: Config) -> tuple[Config, Trace]:
    """What each rank of `moe verify` runs. The config is the one that ran, with the launcher's number of ranks."""
    small = shrink(config)
    return small, trace_step(small)


def trace_step(config: Config, choices: dict[tuple[int, ...], Tensor] | None = None) -> Trace:
    """Runs step 1 through the real trainer, on random tokens. With `choices`, the routers are made to follow those."""
    config = replace(
        settle_backend(config),
        optim=replace(config.optim, clip_norm=None),
        trainer=replace(config.trainer, max_steps=2, val_every=None),  # the last step would validate
    )
    size = config.data.global_batch * config.data.seq_len + 1
    tokens = np.random.default_rng(config.seed).integers(BYTE_VOCABULARY, size=size)
    tracer = _Tracer(choices)
    module = LanguageModel(config, TokenStream(Corpus(tokens, tokens, BYTE_VOCABULARY, ""), config, rank()))
    build_trainer(config, [tracer]).fit(module)
    return tracer.trace


def reference_config(config: Config) -> Config:
    """One process on the CPU. The micro-batches stay as they are, since `scope=micro_batch` is defined by them."""
    single = ParallelConfig(fsdp=False, replicate=1, ep=1, dispatcher="all_to_all", prefetch=False, collectives="auto")
    return replace(
        config,
        backend=BackendConfig(name="reference"),
        parallel=single,
        model=replace(config.model, recompute=False, compile=False),
        trainer=replace(config.trainer, accelerator="cpu", precision="fp32", devices=1, num_nodes=1),
    )


def compare(trace: Trace, reference: Trace, precision: str) -> list[Finding]:
    """The error of each loss, and the worst among the tensors of each kind of gradient."""
    tolerance = TOLERANCES[precision]
    findings = [
        Finding(name, abs(trace.metrics[name] / reference.metrics[name] - 1), tolerance)
        for name in ("train/loss", "train/aux_loss", "train/z_loss", "train/grad_norm")
    ]
    errors = defaultdict(list)
    for name, expected in reference.gradients.items():
        kind = next(kind for pattern, kind in _KINDS.items() if re.search(pattern, name))
        errors[kind].append(_relative_error(trace.gradients[name], expected))
    findings += [
        Finding(f"gradient: {kind}", torch.tensor(each).max().item(), tolerance) for kind, each in errors.items()
    ]
    findings.append(Finding("selection bias update", _relative_error(trace.bias_updates, reference.bias_updates), 0.0))
    findings.append(Finding("share of slots rerouted", reference.rerouted, REROUTED_TOLERANCES[precision]))
    return findings


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    difference = (actual.double() - expected.double()).norm()
    return 0.0 if difference == 0 else (difference / expected.double().norm()).item()


class _Tracer(Callback):
    """One rerouted token changes an expert's gradient by far more than rounding does. So the reference follows the
    choices of the run under test, and counts how often it would have chosen otherwise."""

    def __init__(self, choices: dict[tuple[int, ...], Tensor] | None) -> None:
        self.trace, self.choices = Trace(), choices
        self.sequences: list[tuple[int, ...]] = []  # of the forward pass under way
        self.rerouted: list[Tensor] = []

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.decoder.register_forward_pre_hook(self._note_sequences)
        module.decoder.register_forward_hook(self._note_choices)
        generator = torch.Generator().manual_seed(0)
        for index, layer in enumerate(module.decoder.moe_layers()):
            bias = layer.router.selection_bias
            if module.config.balance.bias_rate:  # as if some ten steps had moved it
                bias.copy_(10 * module.config.balance.bias_rate * torch.randn(len(bias), generator=generator))
            if self.choices is not None:
                layer.router.select = self._following(layer.router.select, self.choices, index)
        self.biases = self._biases(module)

    def _note_sequences(self, decoder: Any, inputs: tuple[Tensor, ...]) -> None:
        self.sequences = [tuple(row) for row in inputs[0].tolist()]

    def _note_choices(self, decoder: Any, inputs: Any, output: Any) -> None:
        self.trace.choices.update(zip(self.sequences, output.stats.expert_ids.cpu().unbind(1), strict=True))

    def _following(self, select: Any, choices: dict[tuple[int, ...], Tensor], layer: int) -> Any:
        def follow(logits: Tensor) -> Tensor:
            given = torch.cat([choices[sequence][layer] for sequence in self.sequences])
            self.rerouted.append((given[:, :, None] != select(logits)[:, None, :]).all(-1).float().mean())
            return given

        return follow

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        for name, parameter in module.decoder.named_parameters():
            self.trace.gradients[name] = gather_whole(parameter.grad)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        trace, trainer.should_stop = self.trace, True
        trace.metrics, trace.bias_updates = module.metrics, self._biases(module) - self.biases
        trace.choices = {key: ids for part in gather_from_ranks(trace.choices) for key, ids in part.items()}
        trace.rerouted = torch.stack(self.rerouted).mean().item() if self.rerouted else 0.0

    @staticmethod
    def _biases(module: Any) -> Tensor:
        return torch.stack([layer.router.selection_bias.cpu() for layer in module.decoder.moe_layers()])


def gather_whole(tensor: Tensor) -> Tensor:
    """On the CPU. Every rank's shard is used, so copies that disagree show up as NaN."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu().clone()
    whole, filled = torch.zeros(tensor.shape), torch.zeros(tensor.shape, dtype=torch.bool)
    for offsets, shard in gather_from_ranks((shard_offsets(tensor), to_local(tensor).detach().cpu())):
        place = tuple(slice(start, start + size) for start, size in zip(offsets, shard.shape, strict=True))
        if shard.numel():
            whole[place] = shard.masked_fill(filled[place] & (whole[place] != shard), torch.nan)
            filled[place] = True
    return whole
