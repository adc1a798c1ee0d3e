"""Times forward and backward of transformers' models with its `grouped_mm` and with our experts backends.

python scripts/benchmark_transformers.py moe_grouped_mm moe_triton
python scripts/benchmark_transformers.py moe_grouped_mm --device cpu --tiny
"""

import argparse
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from moe.errors import UserError
from moe.interop.transformers import register

BASELINE = "grouped_mm"
TOLERANCE = 2e-2
ATTENTION = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
MODELS: dict[str, dict[str, Any]] = {
    # Qwen3-30B-A3B
    "qwen3_moe": ATTENTION
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    # gpt-oss-20b, which differs from the class's defaults in its number of experts and layers
    "gpt_oss": {"num_local_experts": 32},
}
TINY = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "head_dim": 8}


def build(model_type: str, options: argparse.Namespace) -> Any:
    """Decoder layers alone: no head, and next to no embedding."""
    settings = MODELS[model_type] | (TINY if options.tiny else {})
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=options.layers, vocab_size=256, **settings)
    torch.manual_seed(0)
    with torch.device(options.device):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, experts_implementation=BASELINE)
    return model.train()


def differentiate(module: Any, forward: Callable[[], Tensor], inputs: list[Tensor], upstream: Tensor) -> list[Tensor]:
    output = forward()
    grads = torch.autograd.grad(output, [*inputs, *module.parameters()], upstream, allow_unused=True)
    return [output.detach(), *(grad for grad in grads if grad is not None)]


def workloads(model: Any, options: argparse.Namespace) -> tuple[Callable[[], list[Tensor]], ...]:
    """Forward and backward of the first layer's experts on a fixed routing, and of all the layers."""
    experts, device = model.layers[0].mlp.experts, options.device
    shape = (options.batch, options.seq_len, model.config.hidden_size)
    states, upstream = (torch.randn(shape, device=device, dtype=torch.bfloat16) for _ in range(2))
    hidden = states.flatten(0, 1).clone().requires_grad_()
    logits, ids = torch.randn(len(hidden), experts.num_experts, device=device).topk(model.config.num_experts_per_tok)
    weights = logits.softmax(-1).bfloat16().requires_grad_()
    states.requires_grad_()

    def alone() -> list[Tensor]:
        return differentiate(experts, lambda: experts(hidden, ids, weights), [hidden, weights], upstream.flatten(0, 1))

    def layers() -> list[Tensor]:
        return differentiate(model, lambda: model(inputs_embeds=states, use_cache=False)[0], [states], upstream)

    def exact() -> list[Tensor]:
        """The experts in fp32, by transformers' loop. In bf16 its own bias gradients are too coarse to compare with."""
        leaves = [each.detach().float().requires_grad_() for each in (hidden, weights)]
        model.set_experts_implementation("eager")
        experts.float()
        results = differentiate(
            experts, lambda: experts(leaves[0], ids, leaves[1]), leaves, upstream.flatten(0, 1).float()
        )
        experts.bfloat16()
        return results

    return exact, alone, layers


def worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    errors = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def milliseconds(step: Callable[[], object], options: argparse.Namespace) -> float:
    """The median by the wall clock, so that the host's work counts. The first two steps warm up."""
    device, times = torch.get_device_module(options.device), []
    for _ in range(2 + options.repeats):
        device.synchronize()
        start = time.perf_counter()
        step()
        device.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[2:])


def compare(model_type: str, options: argparse.Namespace) -> bool:
    """Prints a row for each implementation. False if one of ours is wrong or fails."""
    model = build(model_type, options)
    exact, *steps = workloads(model, options)
    expected, baseline, passed = exact(), None, True
    for name in [BASELINE, *options.implementations]:
        try:
            model.set_experts_implementation(name)
            error = worst_error(steps[0](), expected)
            if name == BASELINE or error <= TOLERANCE:
                times = [milliseconds(step, options) for step in steps]
                baseline = times if name == BASELINE else baseline
                gains = (
                    [f"{old / new:.2f}x" for old, new in zip(baseline, times, strict=True)] if baseline else ["", ""]
                )
                cells = [f"{times[0]:.2f}", gains[0], f"{times[1]:.1f}", gains[1], f"{error:.1e}"]
            else:
                cells, passed = ["wrong", "", "", "", f"{error:.1e}"], False
        except UserError as refusal:
            print(refusal, file=sys.stderr)
            cells = ["refused", "", "", "", ""]
        except Exception:  # the other rows are still worth having
            traceback.print_exc()
            cells, passed = ["failed", "", "", "", ""], False
        print(f"| {model_type} | `{name}` | {' | '.join(cells)} |", flush=True)
    return passed


def main(arguments: list[str] | None = None) -> int:
    ours = register()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("implementations", nargs="*", help=f"to compare with {BASELINE}: {', '.join(ours)}")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to check the script")
    options = parser.parse_args(arguments)
    if unknown := set(options.implementations) - set(ours):
        parser.error(f"unknown implementation {', '.join(sorted(unknown))}. Choose from: {', '.join(ours)}.")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU. --device cpu --tiny checks the script without one.")
    options.implementations = options.implementations or [name for name in ours if name != "moe_npu"]
    if options.tiny:
        options.layers, options.batch, options.seq_len, options.repeats = 1, 2, 16, 1

    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}. ", end="")
    print(f"bf16, {options.batch} x {options.seq_len} tokens, {options.layers} layers, forward and backward.\n")
    print("| Model | Implementation | Experts, ms | Gain | Whole layers, ms | Gain | Worst error |")
    print("|---|---|---:|---:|---:|---:|---:|")
    return sum(not compare(model_type, options) for model_type in options.models)


if __name__ == "__main__":
    sys.exit(main())
