"""The arithmetic that a token needs, and that the devices can do."""

import torch
from torch import nn

from moe.config.schema import Config
from moe.model.decoder import Decoder, active_parameters

# NVIDIA's figures for dense bf16 products. The first entry that a device's name contains counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def flops_per_token(config: Config, decoder: Decoder) -> float:
    """Forward and backward, from the active parameters and the head, without recomputation."""
    return sum(flops_by_block(config, decoder))


def flops_by_block(config: Config, decoder: Decoder) -> list[float]:
    """The last one's include all that follows it."""
    model, length = config.model, config.data.seq_len
    per_key = model.heads * (model.head_size + (model.value_dim or model.head_size))
    products = 3 if config.lora.rank is None else 2  # LoRA's frozen matrices have no gradient of their own

    def of_layer(index: int, module: nn.Module) -> float:
        window = min(model.window(index) or length, length)
        keys = window * (1 - window / (2 * length))  # that a query sees, on average
        return 2 * (products * active_parameters(module) + 3 * per_key * keys)

    flops = [of_layer(index, module) for index, module in enumerate([*decoder.layers, *decoder.mtp])]
    end = active_parameters(decoder.norm) + (1 + model.mtp_depth) * decoder.lm_head.weight.numel()
    return [*flops[: model.layers - 1], sum(flops[model.layers - 1 :]) + 2 * products * end]


def peak_tokens_per_second(config: Config, decoder: Decoder, device: torch.device) -> float | None:
    """Of all ranks, if they did nothing but that arithmetic at their peak rate. None where the rate is unknown."""
    tflops = config.trainer.peak_tflops
    if tflops is None and device.type == "cuda" and config.trainer.computes_in_bf16:
        name = torch.cuda.get_device_name(device)
        tflops = next((rate for kind, rate in _PEAK_TFLOPS.items() if f" {kind}" in name), None)
    return tflops and tflops * 1e12 * config.trainer.world_size / flops_per_token(config, decoder)
