"""The Lightning module. One Lightning batch is one optimizer step."""

from typing import Any, cast

import torch
from lightning import LightningModule
from torch import Tensor

from moe.config.schema import Config
from moe.data.stream import Batch, TokenStream
from moe.model.decoder import DecoderOutput
from moe.model.weights import WeightSource
from moe.parallel.grad_norm import clipping_divisor, divide_gradients, gradient_norm
from moe.parallel.meshes import ALONE, Meshes
from moe.runs.expert_load import ExpertLoad
from moe.training.building import materialize, outline_decoder
from moe.training.callbacks.stopper import Stop
from moe.training.metrics import Speedometer, describe_step, describe_tokens, describe_validation
from moe.training.optim.adamw import AdamW
from moe.training.optim.build import build_optimizer
from moe.training.optim.learning_rate import LearningRate
from moe.training.scoring import Scorer
from moe.training.step.bias import BiasUpdate
from moe.training.step.build import build_runner
from moe.training.step.divergence import DivergenceGuard, require_finite
from moe.training.step.objective import Objective
from moe.training.step.pipeline import Pipeline
from moe.training.step.runners import EagerStep
from moe.training.step.terms import terms_of


class LanguageModel(LightningModule):
    """Optimizes manually: Lightning's accumulation averages averages, and its clipping cannot span two meshes.

    On a GPU, only steps that log, validate or save wait for the device.
    """

    def __init__(
        self,
        config: Config,
        vocab_size: int,
        weights: WeightSource | None = None,
        learning_rate: LearningRate | None = None,
    ) -> None:
        """`config` has no `auto` left."""
        super().__init__()
        self.automatic_optimization = False
        self.config, self._weights = config, weights
        self.learning_rate = learning_rate or LearningRate.of(config)
        self.decoder = outline_decoder(config, config.model.vocab_size or vocab_size)
        self.stop = Stop.NO  # the same on every rank
        self.metrics: dict[str, float] = {}  # of the last step, if it logs or validates
        self.load: ExpertLoad | None = None  # on the validation text, if it validates

    def configure_model(self) -> None:
        if not next(self.decoder.parameters()).is_meta:
            return
        device, meshes = self.trainer.strategy.root_device, self._meshes
        self.speedometer = Speedometer(self.config, self.decoder, device)  # while it still has all its blocks
        self.precision = materialize(self.decoder, self.config, device, meshes, self._weights)
        self.groups = ALONE if meshes is None else meshes.groups
        ranks = self.groups.pipeline
        self._pipeline = None if ranks is None else Pipeline(self.config, self.decoder, ranks, device)
        torch.manual_seed(self.config.seed + self.global_rank)

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.decoder, self.config.optim, self.precision)
        self._scheduler = self.learning_rate.scheduler(optimizer, self.global_step)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self._scheduler, "interval": "step"}}

    def configure_objective(self, kind: type[Objective] = Objective) -> Objective:
        terms = terms_of(self.config, self.decoder, self.groups)
        return kind(terms, self.config.balance, self, self.manual_backward, self.device, self.biases, self.groups)

    def on_fit_start(self) -> None:
        self.biases = BiasUpdate(self.decoder, self.config, self.groups)
        self.objective = self.configure_objective()
        self.runner = build_runner(self.config, self.decoder, self.device, self._meshes, self._pipeline)
        self.guard = DivergenceGuard(self.device)

    def teardown(self, stage: str) -> None:
        """Frees the device's memory that Lightning does not know of."""
        self.runner = EagerStep()  # before the process group goes, whose collectives a graph may hold
        self.precision.release()

    def forward(self, batch: Batch, with_routing: bool = False, **options: Any) -> DecoderOutput:
        with self.precision.installed():
            return (self._pipeline or self.decoder)(**batch.arguments, with_routing=with_routing, **options)

    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        step = self.global_step + 1
        self.metrics, self.load = {}, None
        self.speedometer.begin_step()
        self.precision.zero_gradients()
        with self.precision.installed():  # backward too, which may recompute
            self._totals = self.runner(self.objective, step, batch.split(self.config.micro_batch))
        self._scalars = {f"train/{name}": value.mean() for name, value in self._totals.terms.items()}
        self._scalars["train/grad_norm"] = norm = gradient_norm(self.decoder.distinct_parameters())
        moved = self.biases.moved(step, self._totals.counts)
        self.guard.watch(step, self._scalars | {"the selection bias": moved.sum()})
        self._update_weights(norm)
        self.biases.apply(moved, skip=self.guard.tripped)
        self.trainer.callback_metrics.update(self._scalars)  # `self.log` would cost a small model a sixth of its step
        return {"loss": self._scalars["train/loss"]}

    def _update_weights(self, norm: Tensor) -> None:
        optimizer: Any = self.optimizers()
        divisor = clipping_divisor(norm, self.config.optim.clip_norm)
        if not (isinstance(optimizer.optimizer, AdamW) and optimizer.optimizer.guard(divisor, self.guard.tripped)):
            self.guard.check()
            divide_gradients(self.decoder.parameters(), divisor)
            torch.autograd.graph.increment_version(list(self.precision.copies))  # a step through `.data` would not
        optimizer.step()
        self._scheduler.step()

    @property
    def validates(self) -> bool:
        """After the step that has just been taken."""
        return self.stop.finishes or self.config.trainer.is_due(self.global_step, self.config.trainer.val_every)

    def on_train_batch_end(self, *_: Any) -> None:
        """After the callbacks', which may have stopped the run."""
        schedule, step = self.config.trainer, self.global_step
        logs = self.validates or schedule.is_due(step, schedule.log_every)
        if logs or schedule.is_due(step, schedule.checkpoint_every):
            self.guard.check()
            self.speedometer.pause()
        if logs:
            self.metrics = {name: value.item() for name, value in self._scalars.items()}
            self.metrics["train/lr"] = self.learning_rate(step)
            self.metrics |= describe_tokens(self._stream.consumed(step))
            self.metrics |= describe_step(self.config, self.biases.current(), step, self._totals)
            self.metrics |= self.speedometer.read()
            health = {name: torch.tensor(value) for name, value in self.metrics.items() if name.startswith("moe/")}
            self.trainer.callback_metrics.update(health)

    def on_validation_start(self) -> None:
        self.runner.make_room()
        self._scorer = Scorer(self._stream.corpus, self.device)

    def validation_step(self, batch: Batch) -> None:
        self._scorer.add(self(batch), batch)

    def on_validation_epoch_end(self) -> None:
        sources, scores = self._stream.corpus.sources, self._scorer.scores()
        metrics, self.load = describe_validation(sources, scores, self.config.model.moe_layers)
        require_finite(metrics, self.global_step)
        self.metrics |= metrics
        self.log_dict(metrics, logger=False)  # the loggers get `self.metrics`, which Lightning has not rounded to fp32

    @property
    def _meshes(self) -> Meshes | None:
        return getattr(self.trainer.strategy, "meshes", None)

    @property
    def _stream(self) -> TokenStream:
        return cast(Any, self.trainer).datamodule.stream
