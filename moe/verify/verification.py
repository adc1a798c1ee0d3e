"""One small step of a user's routing, backend and layout, against one process in fp32 with the reference backend."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moe.config.layer import DEFAULT_LIMITS, BackendConfig
from moe.config.layout import ParallelConfig
from moe.config.schema import Config
from moe.data.tokenizer import BYTE_VOCABULARY
from moe.kernels.attention.flash import HEAD_SIZES
from moe.kernels.experts.tiling import LEAST_TUNED_WIDTH
from moe.plan.plan import decided
from moe.registry import BIAS_RULES
from moe.training.resolve import resolve
from moe.verify.tracing import Trace, trace_step

# By relative norm. bf16 rounds at 4e-3, and a gradient has been through some dozens of roundings.
TOLERANCES = {"fp32": 1e-5, "bf16": 3e-2}
# The share of slots that may go to another expert than in the reference, since rounding turns near-ties.
REROUTED_TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2}

# Of the update from given gradients. Muon's iteration magnifies its own rounding some hundred times.
UPDATE_TOLERANCES = {"fp32": 1e-3, "bf16": 3e-2}
# Of a bias that is read off a statistic of the scores, where rounding can move a token to a histogram's next bin.
STATISTIC_TOLERANCES = {"fp32": 1e-2, "bf16": 5e-2}

_ROLES = {"router": "gate", "shared_experts": "shared experts", "norm": "norms", "dense_mlp": "dense MLP"}


@dataclass(frozen=True)
class Finding:
    what: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # NaN fails


def shrink(config: Config) -> Config:
    """Keeps the routing, the balance, the backend, the layout, the kind of block and the masks.

    Each rank has three micro-batches, since a CUDA graph runs the first, records the second and repeats for the third.
    A pipeline or divided sequences may need more of them, more blocks or more heads.
    """
    model, balance, parallel = config.model, config.balance, config.parallel
    dense = int(model.dense_layers > 0 or model.moe_every > 1)
    layers, queries = max(dense + 2, parallel.stages), math.lcm(4, parallel.cp)
    sequences = 2 * math.ceil(3 / parallel.pp) * parallel.pp * config.layout.data_ranks
    sizes: dict[str, Any] = {"hidden": 128, "expert_width": 32, "layers": layers, "moe_every": 1}
    sizes["dense_layers"] = layers if model.dense_layers == model.layers else dense
    if config.trainer.precision == "fp8" and config.trainer.accelerator == "cuda":
        sizes["expert_width"] = LEAST_TUNED_WIDTH  # so that Hopper's own kernels are the ones checked
    if model.sliding_window:
        sizes |= {"sliding_window": 12, "sliding_layers": model.sliding_layers and [0]}
    head_size = min(HEAD_SIZES) if config.backend.attention == "flash" else 32
    heads: dict[str, Any] = {
        "heads": queries,
        "kv_heads": queries if model.num_kv_heads == model.heads else 2,
        "head_dim": head_size,
    }
    heads["rotary_dim"] = head_size if model.rotary_size == model.head_size else 16
    if model.kv_rank is not None:
        heads |= {"kv_rank": 32, "q_rank": model.q_rank and 48, "value_dim": 16}
    trainer = config.trainer
    return replace(
        config,
        trainer=replace(trainer, fp8_min_width=16) if model.hidden >= trainer.fp8_min_width else trainer,
        model=replace(model, **sizes, **heads, vocab_size=None, dense_width=None, init_std=0.02),
        parallel=replace(parallel, pp_layers=None),
        data=replace(config.data, seq_len=8 * queries, micro_batch=2, global_batch=sequences),
        # Faint coefficients, and a limit that no small model reaches, would hide a fault in what they govern.
        moe=replace(
            config.moe,
            activation_limit=0.6 if config.moe.activation in DEFAULT_LIMITS else None,
            shared_width=config.moe.shared_width and 64,
            hash_layers=min(config.moe.hash_layers, 1),
        ),
        balance=replace(
            balance,
            aux_coeff=balance.aux_coeff and max(balance.aux_coeff, 0.1),
            z_coeff=balance.z_coeff and max(balance.z_coeff, 0.01),
            global_counts="exact",  # the running estimate differs by layout, by design
            losses={
                name: coefficient and max(coefficient, 0.01, key=abs) for name, coefficient in balance.losses.items()
            },
            schedule={},
        ),
        optim=replace(config.optim, lr=0.01, warmup_steps=0),  # an update far above the weights' own rounding
    )


def trace_small_step(config: Config) -> tuple[Config, Trace]:
    """What each rank of `moe verify` runs. The config is the one that ran, with the launcher's number of ranks."""
    small = shrink(resolve(config, lambda known: decided(known, known.model.vocab_size or BYTE_VOCABULARY)))
    return small, trace_step(small)


def reference_config(config: Config) -> Config:
    """One process on the CPU. The micro-batches stay as they are, since they define capacity and their aux loss."""
    single = ParallelConfig(fsdp=False, replicate=1, ep=1, dispatcher="auto", prefetch=False, collectives="auto")
    one_cpu = replace(config.trainer, accelerator="cpu", devices=1, num_nodes=1)
    return replace(
        config,
        backend=BackendConfig(name="reference"),
        parallel=single.plainest(),
        model=replace(config.model, recompute=False, compile=False),
        trainer=replace(one_cpu, precision="fp32", grad_precision="fp32", cuda_graph=False),
    )


def judge(config: Config, trace: Trace) -> list[Finding]:
    """Compares `trace`, which is a step of `config`, with the reference."""
    plain, precision = reference_config(config), config.trainer.precision
    if precision == "fp8":
        return _judge_fp8(plain, trace)
    reference = trace_step(plain, trace)
    bias_tolerance = _bias_tolerance(config.balance.bias_rule, precision)
    findings = compare(trace, reference, precision, bias_tolerance)
    if precision == "fp32" or config.moe.activation in ("swiglu", "geglu"):
        return findings
    # At a kink, rounding flips the derivative itself. What that costs is measured on the reference backend.
    rounded = trace_step(replace(plain, trainer=replace(plain.trainer, precision=precision)), trace)
    return [
        replace(finding, tolerance=max(finding.tolerance, 2 * noise.error))
        for finding, noise in zip(findings, compare(rounded, reference, precision, bias_tolerance), strict=True)
    ]


def _judge_fp8(plain: Config, trace: Trace) -> list[Finding]:
    """Against the emulation, to which it must be as near as bf16 is to fp32, or else nearer than fp32 is.

    A cast magnifies bf16's rounding: a value that rounds the other way before it may land a whole step of FP8 away.
    """
    emulated = trace_step(replace(plain, trainer=replace(plain.trainer, precision="fp8")), trace)
    bias_tolerance = _bias_tolerance(plain.balance.bias_rule, "bf16")
    findings = compare(trace, emulated, "bf16", bias_tolerance)
    costs = compare(emulated, trace_step(plain, trace), "bf16", bias_tolerance)
    return [
        replace(finding, tolerance=max(finding.tolerance, cost.error))
        for finding, cost in zip(findings, costs, strict=True)
    ]


def _bias_tolerance(rule: str, precision: str) -> float:
    if BIAS_RULES[rule].statistic is not None:
        return STATISTIC_TOLERANCES[precision]
    return 0.0 if rule == "sign" else TOLERANCES["fp32"]  # another rule's arithmetic may round by device


def compare(trace: Trace, reference: Trace, precision: str, bias_tolerance: float) -> list[Finding]:
    """The error of each loss, and the worst among the tensors of each kind of gradient."""
    tolerance = TOLERANCES[precision]
    findings = [
        Finding(name, _relative_error(torch.tensor(trace.metrics[name]), torch.tensor(expected)), tolerance)
        for name, expected in reference.metrics.items()
        if name.startswith("train/") and name not in ("train/lr", "train/tokens")
    ]
    errors = defaultdict(list)
    for name, expected in reference.gradients.items():
        errors[_kind(name, reference.roles[name])].append(_relative_error(trace.gradients[name], expected))
    findings += [
        Finding(f"gradient: {kind}", torch.tensor(each).max().item(), tolerance) for kind, each in errors.items()
    ]
    updates = (torch.cat([each.updates[name].flatten() for name in reference.updates]) for each in (trace, reference))
    findings.append(Finding("update of the weights", _relative_error(*updates), UPDATE_TOLERANCES[precision]))
    findings.append(Finding("stale bf16 copies", trace.stale_copies, 0))
    bias_error = _relative_error(trace.bias_updates, reference.bias_updates)
    findings.append(Finding("selection bias update", bias_error, bias_tolerance))
    findings.append(Finding("share of slots rerouted", reference.rerouted, REROUTED_TOLERANCES[precision]))
    return findings


def _kind(name: str, role: str) -> str:
    """The experts' two matrices have kernels of their own, and so a line each."""
    if role == "experts":
        return "experts, gate and up" if "gate_up" in name else "experts, down"
    return _ROLES.get(role, role)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    difference = (actual.double() - expected.double()).norm()
    return 0.0 if difference == 0 else (difference / expected.double().norm()).item()
