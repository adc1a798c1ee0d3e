"""The Lightning module. One Lightning batch is one optimizer step: this rank's share of a global batch."""

import contextlib
import time
from typing import cast

import torch
from lightning import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor

from moe.config.schema import Config
from moe.data.stream import Batch, TokenStream
from moe.kernels.support import runs_triton
from moe.model.decoder import Decoder
from moe.model.initialization import initialize
from moe.model.loss import cross_entropy_sum
from moe.model.weights import WeightSource, load_weights
from moe.parallel.grad_norm import clipping_divisor, divide_gradients, gradient_norm
from moe.parallel.sharding import shard_decoder
from moe.routing.health import max_violation
from moe.routing.stats import RoutingStats
from moe.training.callbacks.health import ExpertLoad, routing_metrics
from moe.training.cuda_graph import CudaGraphStep
from moe.training.divergence import DivergenceGuard, require_finite
from moe.training.objective import StepTotals, accumulate_gradients, sum_columns
from moe.training.optim.build import build_optimizer, guard_within_step, learning_rate
from moe.training.precision import MixedPrecision
from moe.training.resolve import DTYPES, keeps_working_weights
from moe.training.strategy import ShardedStrategy


class LanguageModel(LightningModule):
    """Optimizes manually: Lightning's accumulation averages averages, and its clipping cannot span two meshes."""

    def __init__(self, config: Config, stream: TokenStream, weights: WeightSource | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.config, self.stream, self.weights = config, stream, weights
        self.step = stream.done  # optimizer steps taken, those before a resume included
        self.metrics: dict[str, float] = {}  # of that step, if it logs, validates or saves
        self.load: ExpertLoad | None = None  # on the validation text, if that step validates
        self.seconds = 0.0  # of training up to the last step with metrics, without validating and saving
        self._started: float | None = None  # when the step after that one began
        self.working: MixedPrecision | None = None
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
        config = self.config
        if keeps_working_weights(config):
            self.working = MixedPrecision(self.decoder, DTYPES[config.trainer.grad_precision])
        return build_optimizer(self.decoder, config.optim, DTYPES[config.trainer.precision], self.working)

    def train_dataloader(self) -> TokenStream:
        return self.stream

    def on_train_start(self) -> None:
        self.guard = DivergenceGuard(self.device)
        self.replay = CudaGraphStep(self.device) if self.config.trainer.cuda_graph else None

    def teardown(self, stage: str) -> None:
        """Frees the device's memory that Lightning does not know of."""
        self.replay = None
        if self.working is not None:
            self.working.release()

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        # A copy from pageable memory may wait for the GPU.
        return Batch(*(field.pin_memory() for field in batch)) if self.device.type == "cuda" else batch

    def forward(self, batch: Batch) -> tuple[Tensor, RoutingStats]:
        # Not Lightning's autocast, which would also cover backward, and on a CPU turn the gate's gradient to bf16.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.trainer.precision == "bf16"):
            logits, stats = self.decoder(batch.inputs, batch.mask)
        fuse = self.config.backend.fuses_the_rest and runs_triton(self.device)
        return cross_entropy_sum(logits, batch.targets, batch.mask, fuse), stats

    def _computing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.working is None else self.working.installed()

    def training_step(self, batch: Batch) -> None:
        """On a GPU, only steps that log, validate or save wait for the device."""
        config, schedule, step = self.config, self.config.trainer, self.step + 1
        self._started = self._started or time.perf_counter()
        if self.working is None:
            self.zero_grad()
        else:
            self.working.zero_gradients()
        with self._computing():
            micro_batches = batch.split(config.micro_batch)
            totals = accumulate_gradients(self, self.manual_backward, micro_batches, config.balance, self.replay)
        scalars = {
            "train/loss": totals.loss,
            "train/aux_loss": totals.aux_loss.mean(),
            "train/z_loss": totals.z_loss.mean(),
            "train/grad_norm": gradient_norm(self.decoder.parameters()),
        }
        self.guard.watch(step, scalars)
        self._update(step, scalars["train/grad_norm"], totals.counts)

        self.metrics, self.load = {}, None
        periods = (schedule.log_every, schedule.val_every, schedule.checkpoint_every)
        if any(schedule.is_due(step, every) for every in periods):
            self.guard.check()
            self.metrics = {name: value.item() for name, value in scalars.items()} | self._describe(step, totals)
            self.seconds, self._started = self.seconds + time.perf_counter() - self._started, None
        if schedule.is_due(step, schedule.val_every):
            self._validate()
            require_finite(self.metrics, step)
        self.step = step

    def _update(self, step: int, norm: Tensor, counts: Tensor) -> None:
        config, optimizer = self.config, cast(LightningOptimizer, self.optimizers())
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, config)
        divisor = clipping_divisor(norm, config.optim.clip_norm)
        if not guard_within_step(optimizer.optimizer, divisor, self.guard.tripped):
            self.guard.check()
            divide_gradients(self.decoder.parameters(), divisor)
        optimizer.step()
        if config.balance.bias_rate:
            # Counts of zero are even, and move no bias.
            for layer, layer_counts in zip(self.decoder.moe_layers(), counts * ~self.guard.tripped, strict=True):
                layer.update_bias(layer_counts, config.balance.bias_rate)

    def _describe(self, step: int, totals: StepTotals) -> dict[str, float]:
        config, totals = self.config, StepTotals(*(each.cpu() for each in totals))
        metrics = {
            "train/lr": learning_rate(step, config),
            "train/tokens": step * config.data.global_batch * config.data.seq_len,
        }
        if config.moe.capacity_factor is not None:
            metrics["moe/dropped_share"] = (totals.dropped / totals.counts.sum()).item()
        if config.layout.ep > 1:
            metrics["perf/dispatch_bytes"] = totals.bytes_sent.item()
        if self.device.type == "cuda":
            metrics["perf/peak_memory_bytes"] = torch.cuda.max_memory_allocated(self.device)
        biases = torch.stack([layer.router.selection_bias for layer in self.decoder.moe_layers()]).cpu()
        return metrics | routing_metrics(totals, biases, config.model.moe_layers)

    @torch.no_grad()
    def _validate(self) -> None:
        """Run from the step, since Lightning's schedule would count from the last resume."""
        if self.replay is not None:
            self.replay.release()
        parts = []
        with self._computing():
            for batch in self.stream.validation():
                loss, stats = self(batch.to(self.device))
                parts.append((loss, stats.tokens[0].sum(), stats.counts.sum(1)))
        loss, tokens, counts = sum_columns(parts)
        self.metrics["val/loss"] = loss.item() / tokens.item()
        self.metrics["val/max_violation"] = max_violation(counts.cpu()).mean().item()
        self.load = ExpertLoad(list(self.config.model.moe_layers), counts.tolist())
