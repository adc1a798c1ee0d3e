"""The numbers of a logged step. All of it runs on the host."""

import math
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from moe.config.schema import Config
from moe.data.corpus import Source
from moe.data.stream import Consumed
from moe.model.decoder import Decoder
from moe.model.flops import peak_tokens_per_second
from moe.routing.health import dead_share, load_entropy, max_violation
from moe.runs.expert_load import ExpertLoad
from moe.training.scoring import Score
from moe.training.step.objective import StepTotals


def describe_tokens(consumed: Consumed) -> dict[str, float]:
    return {"train/tokens": consumed.tokens, **{f"tokens/{name}": count for name, count in consumed.by_name.items()}}


def describe_validation(
    sources: Sequence[Source], scores: Sequence[Score], layers: Sequence[int]
) -> tuple[dict[str, float], ExpertLoad | None]:
    """The totals weigh each source as training does, whatever the size of its held-out part."""
    weights = [source.weight / sum(each.weight for each in sources) for source in sources]
    named = {source.name: score for source, score in zip(sources, scores, strict=True) if source.name is not None}
    loss = sum(weight * score.loss for weight, score in zip(weights, scores, strict=True))
    bytes_per_token = sum(
        weight * max(1, score.bytes) / max(1, score.tokens) for weight, score in zip(weights, scores, strict=True)
    )
    metrics = {"val/loss": loss, "val/bits_per_byte": loss / math.log(2) / bytes_per_token}
    by_source = {f"val_loss/{name}": score.loss for name, score in named.items()}
    if not layers:
        return metrics | by_source, None
    slots = [int(score.counts[0].sum()) for score in scores]
    scaled = (
        each.counts.double() * weight * sum(slots) / own
        for each, weight, own in zip(scores, weights, slots, strict=True)
    )
    counts = torch.stack(list(scaled)).sum(0).round().long()
    metrics["val/max_violation"] = max_violation(counts).mean().item()
    return metrics | by_source, ExpertLoad(
        list(layers), counts.tolist(), {name: each.counts.tolist() for name, each in named.items()}
    )


def describe_step(config: Config, biases: Tensor, step: int, totals: StepTotals) -> dict[str, float]:
    balance, device = config.balance, totals.counts.device
    metrics = {f"schedule/{name}": balance.strength(name, step) for name in balance.schedule}
    if device.type == "cuda":
        metrics["perf/peak_memory_bytes"] = torch.cuda.max_memory_allocated(device)
    if not config.model.moe_layers:
        return metrics
    if config.moe.capacity_factor is not None:
        metrics["moe/dropped_share"] = (totals.dropped / totals.counts.sum()).item()
    if config.layout.ep > 1:
        metrics["perf/dispatch_bytes"] = totals.bytes_sent.item()
    return metrics | routing_metrics(totals, biases.cpu(), config.model.moe_layers)


def routing_metrics(totals: StepTotals, biases: Tensor, layers: Sequence[int]) -> dict[str, float]:
    """Each measure's mean over the layers, and its value in each. `biases` is [L, E]."""
    counts = totals.counts.cpu()
    measures = {
        "train/aux_loss": totals.terms["aux_loss"].cpu(),
        "moe/max_violation": max_violation(counts),
        "moe/dead_share": dead_share(counts),
        "moe/load_entropy": load_entropy(counts),
        "moe/router_confidence": totals.top_score.cpu(),
        "moe/bias_range": biases.amax(-1) - biases.amin(-1),
    }
    metrics = {name: values.mean().item() for name, values in measures.items()}
    for name, values in measures.items():
        metrics |= {of_layer(name, layer): value for layer, value in zip(layers, values.tolist(), strict=True)}
    return metrics


def of_layer(name: str, layer: int) -> str:
    """wandb groups charts by what precedes the slash, so each measure gets a section."""
    return f"{name.partition('/')[2]}/layer_{layer}"


class Speedometer:
    """Counts the time of training alone, without validating and saving."""

    def __init__(self, config: Config, outline: Decoder, device: torch.device) -> None:
        self._step_tokens = config.data.global_batch * config.data.seq_len
        self._peak = peak_tokens_per_second(config, outline, device)
        self._steps, self._seconds = 0, 0.0  # since the last reading
        self._started: float | None = None

    def begin_step(self) -> None:
        self._steps += 1
        self._started = self._started or time.perf_counter()

    def pause(self) -> None:
        """Once the device has finished the step."""
        self._seconds, self._started = self._seconds + time.perf_counter() - (self._started or 0), None

    def read(self) -> dict[str, float]:
        speed = self._steps * self._step_tokens / self._seconds
        self._steps, self._seconds = 0, 0.0
        return {"perf/tokens_per_s": speed} | ({"perf/mfu": speed / self._peak} if self._peak else {})
