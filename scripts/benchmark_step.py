"""Times whole optimizer steps of `train.py`, and of the same model in transformers, on one device.

python scripts/benchmark_step.py recipe=glm45_2b model.compile=true
python scripts/benchmark_step.py recipe=olmoe_6l --peers stock
python scripts/benchmark_step.py recipe=olmoe_6l model.compile=true trainer.precision=fp8

Each starts from random weights on the same batches, so the last losses must be alike. The peers keep bf16 weights and
gradients beside fp32 master weights, and leave out the balancing. On a GPU each is also tried with its micro-batch as a
CUDA graph, and its better speed counts. With trainer.precision=fp8, `train.py` in bf16 is a peer too.
"""

import argparse
import functools
import gc
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from benchmarking import sonicmoe_unsupported_reason, tuned_sonicmoe
from torch import Tensor

from moe.commands.hydra_app import ROOT, compose
from moe.config.schema import Config
from moe.data.corpus import load_corpus
from moe.data.stream import Batch, TokenStream
from moe.errors import UserError
from moe.hub.families import write_config
from moe.plan.plan import GIB, make_plan
from moe.training.launch.devices import own_device, resolve_device
from moe.training.optim.learning_rate import LearningRate
from moe.training.precision import DTYPES
from moe.training.step.runners import CudaGraphStep, EagerStep

PEERS = {"stock": "transformers, grouped_mm", "sonicmoe": "transformers, SonicMoE, compiled"}
EVERY = 4  # steps in a row, within which nothing waits for the GPU. The first row compiles, and is not timed.
LOSS_TOLERANCE = 0.1  # the initial weights differ

Row = dict[str, float]  # named as in metrics.jsonl
Peers = dict[str, Callable[[], Iterator[Row]]]


def row_count(steps: int) -> int:
    return 1 + math.ceil(steps / EVERY)


def our_rows(overrides: list[str], rows: int) -> list[Row]:
    """Ends the run before its last step, which would validate and save."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            "logger=none",
            f"trainer.log_every={EVERY}",
            "trainer.val_every=null",
            "trainer.checkpoint_every=null",
        ]
        command = [sys.executable, str(ROOT / "train.py"), *overrides, *settings, f"hydra.run.dir={folder}"]
        metrics = Path(folder, "metrics.jsonl")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
            try:
                while not metrics.exists() or metrics.read_text().count("\n") < rows:
                    if run.poll() is not None:
                        raise SystemExit(f"train.py ended before step {rows * EVERY}.")
                    time.sleep(0.1)
            finally:
                run.kill()
        return [json.loads(line) for line in metrics.read_text().splitlines()[:rows]]


@torch.compiler.disable  # it cannot be traced
def sonicmoe_experts(module: Any, hidden: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    return tuned_sonicmoe(expert_ids, hidden, weights, module.gate_up_proj, module.down_proj)


@torch.compile
def compiled_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def build_peer(peer: str, config: Config) -> Any:
    import transformers
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("tuned_sonicmoe", sonicmoe_experts)
    settings = write_config(config) | {"max_position_embeddings": config.data.seq_len}
    with own_device(config):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**settings),
            dtype=DTYPES[config.trainer.precision],
            experts_implementation="grouped_mm" if peer == "stock" else "tuned_sonicmoe",
        )
    if peer == "sonicmoe":
        for layer in model.model.layers:
            layer.compile()
    return model.train()


def peer_rows(model: Any, config: Config, own_loss: bool = True, graph: bool = False) -> Iterator[Row]:
    device = own_device(config)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [weight.detach().to(torch.float32, copy=True) for weight in weights]
    optimizer = torch.optim.AdamW(masters, betas=tuple(config.optim.betas), fused=True)
    tokens = config.data.global_batch * config.data.seq_len
    runner = CudaGraphStep(device) if graph else EagerStep()

    def differentiate(batch: Batch) -> dict[str, Tensor]:
        if own_loss:
            labels = {"labels": batch.targets, "shift_labels": batch.targets, "num_items_in_batch": tokens}
            loss = model(batch.inputs, use_cache=False, **labels).loss
        else:
            loss = compiled_loss(model(batch.inputs, use_cache=False).logits, batch.targets) / tokens
        loss.backward()
        return {"loss": loss.detach()}

    started = time.perf_counter()
    for step, batch in enumerate(TokenStream(load_corpus(config.data), config), 1):
        if step == EVERY and device.type == "cuda":  # tuning's scratch memory is no part of a step
            torch.cuda.reset_peak_memory_stats()
        total = sum(runner.run(differentiate, each)["loss"] for each in batch.to(device).split(config.micro_batch))
        with torch.no_grad():
            for master, weight in zip(masters, weights, strict=True):
                master.grad = weight.grad.to(torch.float32, copy=graph)
                weight.grad = weight.grad.zero_() if graph else None  # a graph adds to the tensor that it knows
            torch.nn.utils.clip_grad_norm_(masters, config.optim.clip_norm or torch.inf)
            optimizer.param_groups[0]["lr"] = LearningRate.of(config)(step)
            optimizer.step()
            optimizer.zero_grad()
            torch._foreach_copy_(weights, masters)
        if step % EVERY == 0:
            row = {"train/loss": total.item(), "perf/tokens_per_s": EVERY * tokens / (time.perf_counter() - started)}
            yield row | ({"perf/peak_memory_bytes": torch.cuda.max_memory_allocated()} if device.type == "cuda" else {})
            started = time.perf_counter()


def show(name: str, rows: list[Row]) -> float:
    """Prints a line, and returns the median speed."""
    speeds, last = [row["perf/tokens_per_s"] for row in rows[1:]], rows[-1]
    speed = statistics.median(speeds)
    figures = [f"{speed:,.0f} tokens/s ({min(speeds):,.0f}-{max(speeds):,.0f})"]
    figures += [f"peak {last[key] / GIB:.1f} GiB" for key in ["perf/peak_memory_bytes"] if key in last]
    figures += [f"MFU {last[key]:.1%}" for key in ["perf/mfu"] if key in last]
    print(f"{name:41}{', '.join(figures)}, loss {rows[0]['train/loss']:.3f} to {last['train/loss']:.3f}", flush=True)
    return speed


def compare(config: Config, overrides: list[str], steps: int, peers: Peers, graphs: Peers | None = None) -> None:
    """Runs `train.py`, then each of the peers, and then the `graphs` of those: last, since a capture may fail."""
    device = torch.cuda.get_device_name() if config.trainer.accelerator == "cuda" else "CPU"
    estimate, rows = make_plan(config, config.model.vocab_size or 0).memory.total, row_count(steps)
    print(f"{device}, torch {torch.__version__}, {' '.join(overrides)}; `moe plan` estimates {estimate / GIB:.1f} GiB")
    print(f"trainer.grad_precision={config.trainer.grad_precision}, trainer.cuda_graph={config.trainer.cuda_graph}")
    ours = our_rows(overrides, rows)
    speed = show("train.py", ours)

    def speed_of(name: str, start: Callable[[], Iterator[Row]]) -> float:
        gc.collect()  # or the last peer's model would count towards this one's memory
        theirs = list(islice(start(), rows))
        their_speed = show(name, theirs)
        if not math.isclose(ours[-1]["train/loss"], theirs[-1]["train/loss"], rel_tol=LOSS_TOLERANCE):
            raise SystemExit(f"The last losses differ by more than {LOSS_TOLERANCE:.0%}, so the speeds do not compare.")
        return their_speed

    speeds = {}
    for name, start in peers.items():
        speeds[name] = speed_of(name, start)
        print(f"  train.py is {speed / speeds[name]:.2f}x as fast")
    for name, start in (graphs or {}).items():
        try:
            better = max(speeds[name], speed_of(f"{name}, graph", start))
            print(f"  train.py is {speed / better:.2f}x as fast as the better of the two")
        except (UserError, RuntimeError) as error:
            print(f"{name} does not run as a graph: {str(error).splitlines()[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--no-graph", nargs="+", choices=PEERS, default=[], help="do not try them as CUDA graphs")
    parser.add_argument("--steps", type=int, default=16, help=f"timed in rows of {EVERY}; the median is reported")
    options, overrides = parser.parse_known_args()
    config = resolve_device(compose(overrides))
    if config.model.vocab_size is None or config.layout.sharded:
        parser.error("choose a recipe for one device that sets model.vocab_size, such as recipe=glm45_2b.")
    if "sonicmoe" in options.peers and (reason := sonicmoe_unsupported_reason()):
        parser.error(f"the sonicmoe peer {reason} See docs/backends.md, or add --peers stock.")

    def rows_of(peer: str, graph: bool) -> Iterator[Row]:
        # In a capture, transformers cannot see that it needs no mask, and would compile anew for a dense one.
        maskless = {"is_tracing": lambda *_: False, "find_packed_sequence_indices": lambda _: None}
        with mock.patch.multiple("transformers.masking_utils", **maskless):
            yield from peer_rows(build_peer(peer, config), config, own_loss=peer == "stock", graph=graph)

    peers: Peers = {}
    if config.trainer.precision == "fp8":  # before this process holds any of the device's memory
        in_bf16 = [*overrides, "trainer.precision=bf16"]
        peers["train.py, bf16"] = lambda: iter(our_rows(in_bf16, row_count(options.steps)))
    peers |= {PEERS[peer]: functools.partial(rows_of, peer, False) for peer in options.peers}
    captured = [peer for peer in options.peers if peer not in options.no_graph and config.trainer.accelerator == "cuda"]
    graphs: Peers = {PEERS[peer]: functools.partial(rows_of, peer, True) for peer in reversed(captured)}
    compare(config, overrides, options.steps, peers, graphs)


if __name__ == "__main__":
    main()
