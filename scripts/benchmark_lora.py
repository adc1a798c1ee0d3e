"""Times whole LoRA steps of `train.py`, and of the same model in transformers with PEFT, on one device.

python scripts/benchmark_lora.py
python scripts/benchmark_lora.py model.layers=48 data.global_batch=1 --peers

The model is Qwen3-30B-A3B cut to 12 layers, with random weights; overrides change it. Both sides train adapters of rank
16 on attention and experts, on 2 x 4096 tokens a step, recompute each block, and keep fp32 masters of the adapters.
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import peft
from benchmark_step import EVERY, Row, build_peer, compare, peer_rows

import moe.interop.transformers
from moe.commands.hydra_app import compose
from moe.config.schema import Config
from moe.training.building import outline_decoder
from moe.training.launch.devices import resolve_device

PEERS = ("grouped_mm", "moe_grouped_mm", "moe_triton")  # transformers' experts_implementation
SETTING = (
    "model=qwen3_30b moe=qwen3 balance=none model.layers=12 model.recompute=true lora.rank=16 data.seq_len=4096 "
    "data.global_batch=2 optim.lr=2e-4 optim.weight_decay=0 trainer.checkpoint=none"
)


def trained_count(model: Any) -> int:
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


def peft_rows(implementation: str, config: Config) -> Iterator[Row]:
    model = build_peer("stock", config)
    model.set_experts_implementation(implementation)
    if config.model.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    settings = peft.LoraConfig(
        r=config.lora.rank or 0,
        lora_alpha=config.lora.alpha,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = peft.get_peft_model(model, settings, autocast_adapter_dtype=False).train()
    ours, theirs = trained_count(outline_decoder(config, config.model.vocab_size or 0)), trained_count(model)
    if ours != theirs:
        raise SystemExit(f"train.py trains {ours:,} parameters and PEFT {theirs:,}, so the speeds do not compare.")
    return peer_rows(model, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["grouped_mm", "moe_triton"])
    parser.add_argument("--steps", type=int, default=16, help=f"timed in rows of {EVERY}; the median is reported")
    options, typed = parser.parse_known_args()
    keys = {each.partition("=")[0] for each in typed}
    overrides = [each for each in SETTING.split() if each.partition("=")[0] not in keys] + typed
    config = resolve_device(compose(overrides))
    if config.model.vocab_size is None or config.lora.rank is None or config.layout.sharded:
        parser.error("it needs one device, model.vocab_size and lora.rank.")

    moe.interop.transformers.register()
    peers = {f"PEFT, {name}": functools.partial(peft_rows, name, config) for name in options.peers}
    compare(config, overrides, options.steps, peers)


if __name__ == "__main__":
    main()
