"""The Lightning module. One Lightning batch is one optimizer step: this rank's share of a global batch."""

import math
import time
from typing import cast

import torch
from lightning import LightningModule
from torch import Tensor

from moe.config.errors import require
from moe.config.schema import Config
from moe.data.stream import Batch, TokenStream
from moe.model.decoder import Decoder
from moe.model.initialization import initialize
from moe.model.loss import cross_entropy_sum
from moe.model.weights import WeightSource, load_weights
from moe.parallel.collectives import sum_over_ranks
from moe.parallel.grad_norm import clip_gradients, gradient_norm
from moe.parallel.sharding import shard_decoder
from moe.routing.balance import max_violation
from moe.routing.stats import RoutingStats
from moe.training.hardware import DTYPES
from moe.training.optim import build_optimizer, learning_rate
from moe.training.step import accumulate_gradients
from moe.training.strategy import ShardedStrategy


class LanguageModel(LightningModule):
    """Optimizes manually: Lightning's accumulation averages averages, and its clipping cannot span two meshes."""

    def __init__(self, config: Config, stream: TokenStream, weights: WeightSource | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.config, self.stream, self.weights = config, stream, weights
        self.step = stream.done  # optimizer steps taken, those before a resume included
        self.metrics: dict[str, float] = {}  # of that step
        self.step_seconds = 0.0  # its duration, without validation
        with torch.device("meta"):
            self.decoder = Decoder(config, config.model.vocab_size or stream.corpus.vocab_size)

    def configure_model(self) -> None:
        if not self.decoder.norm.weight.is_meta:
            return
        if self.config.model.compile:
            for block in self.decoder.layers:
                block.compile()  # in place, so that parameter names stay
        strategy = self.trainer.strategy
        if isinstance(strategy, ShardedStrategy):
            shard_decoder(self.decoder, strategy.meshes, self.config.parallel, DTYPES[self.config.trainer.precision])
        self.decoder.to_empty(device=strategy.root_device)
        torch.manual_seed(self.config.seed + self.global_rank)
        if self.weights is None:
            initialize(self.decoder, self.config.seed, self.config.model.init_std)
        else:
            load_weights(self.decoder, self.weights)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.decoder, self.config.optim, DTYPES[self.config.trainer.precision])

    def train_dataloader(self) -> TokenStream:
        return self.stream

    def forward(self, batch: Batch) -> tuple[Tensor, RoutingStats]:
        # Not Lightning's autocast, which would also cover backward, and on a CPU turn the gate's gradient to bf16.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.trainer.precision == "bf16"):
            logits, stats = self.decoder(batch.inputs, batch.mask)
        return cross_entropy_sum(logits, batch.targets, batch.mask), stats

    def training_step(self, batch: Batch) -> None:
        started, config, step = time.perf_counter(), self.config, self.step + 1
        optimizer = cast(torch.optim.Optimizer, self.optimizers())
        optimizer.zero_grad()
        totals = accumulate_gradients(self, self.manual_backward, batch.split(config.micro_batch), config.balance)
        norm = gradient_norm(self.decoder.parameters())
        on_device = {
            "train/loss": totals.loss,
            "train/aux_loss": totals.aux_loss.mean(),
            "train/z_loss": totals.z_loss.mean(),
            "train/grad_norm": norm,
            "moe/max_violation": max_violation(totals.counts).mean(),
        }
        if config.moe.capacity_factor is not None:
            on_device["moe/dropped_share"] = totals.dropped / totals.counts.sum()
        metrics = dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))
        _require_finite(metrics, step)

        if config.optim.clip_norm is not None:
            clip_gradients(self.decoder.parameters(), norm, config.optim.clip_norm)
        metrics["train/lr"] = learning_rate(step, config)
        for group in optimizer.param_groups:
            group["lr"] = metrics["train/lr"]
        optimizer.step()
        if config.balance.bias_rate:
            for layer, counts in zip(self.decoder.moe_layers(), totals.counts, strict=True):
                layer.update_bias(counts, config.balance.bias_rate)

        metrics["train/tokens"] = step * config.data.global_batch * config.data.seq_len
        bytes_sent = totals.bytes_sent.item()  # also waits for the optimizer, so that the step's time is whole
        if config.layout.ep > 1:
            metrics["perf/dispatch_bytes"] = bytes_sent
        self.step_seconds = time.perf_counter() - started
        if config.trainer.is_due(step, config.trainer.val_every):
            metrics["val/loss"] = self.validation_loss()
            _require_finite(metrics, step)
        self.step, self.metrics = step, metrics

    @torch.no_grad()
    def validation_loss(self) -> float:
        """Nats per token. Run from the step, since Lightning's schedule would count from the last resume."""
        batches = (batch.to(self.device) for batch in self.stream.validation())
        sums = torch.stack([torch.stack([self(batch)[0], batch.mask.sum()]) for batch in batches])
        loss, tokens = sum_over_ranks(sums.sum(0)).tolist()
        return loss / tokens


def _require_finite(metrics: dict[str, float], step: int) -> None:
    broken = ", ".join(f"{name} is {value}" for name, value in metrics.items() if not math.isfinite(value))
    require(
        not broken,
        f"Training diverged at step {step}: {broken}. Nothing of this step was saved.\n"
        "Lower optim.lr or raise optim.warmup_steps; resume= continues from the last checkpoint.",
    )
