"""Ascend NPUs: finding them, Lightning's accelerator for them, and resolving the options of `backend=npu`."""

import importlib.util
import logging
import re
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator

from moe.config.schema import Config
from moe.errors import UserError, require
from moe.experts.npu import backend as npu
from moe.kernels import pypto_gate

log = logging.getLogger(__name__)


def npu_count() -> int:
    """Imports torch_npu if it is installed, which is what teaches PyTorch the device type `npu` and hccl."""
    if not importlib.util.find_spec("torch_npu"):
        return 0
    try:
        return npu.torch_npu().npu.device_count()
    except (ImportError, RuntimeError) as error:
        log.warning(f"torch_npu is installed but does not load: {error}\nSource CANN's set_env.sh, or uninstall it.")
        return 0


class NPUAccelerator(Accelerator):
    def setup_device(self, device: torch.device) -> None:
        npu.torch_npu().npu.set_device(device)

    def teardown(self) -> None:
        npu.torch_npu().npu.empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return npu.torch_npu().npu.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int) -> int:
        return devices

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("npu", index) for index in range(devices)]

    @staticmethod
    def auto_device_count() -> int:
        return npu_count()

    @staticmethod
    def is_available() -> bool:
        return npu_count() > 0

    @staticmethod
    def name() -> str:
        return "npu"


def resolve_npu_options(config: Config, device: torch.device) -> Config:
    """Decides `backend.permute_fusion`, once the backend is known, and checks a PyPTO gate."""
    backend = config.backend
    if backend.name != "npu":
        for key, value in (("permute_fusion", "true"), ("gate", "pypto")):
            require(
                getattr(backend, key) != value,
                f"backend.{key}={value} is an option of backend=npu, and the backend is {backend.name}. Remove it.",
            )
        return config
    local_experts = config.moe.num_experts // config.layout.ep
    require(
        local_experts <= npu.MAX_LOCAL_EXPERTS,
        f"backend=npu takes {npu.MAX_LOCAL_EXPERTS} experts on a rank, not {local_experts}. Raise parallel.ep.",
    )
    if backend.gate == "pypto":
        try:
            pypto_gate.check(config.model.hidden, config.moe.num_experts, device)
        except pypto_gate.PyPTOError as error:
            raise UserError(f"backend.gate=pypto cannot run. {error} That is backend.gate=matmul.") from error
    if backend.permute_fusion == "false":
        return config

    needs = "".join(f"\n  It needs {need}" for need in _unmet_needs_of_fusion(config))
    require(not needs or backend.permute_fusion == "auto", f"backend.permute_fusion=true cannot be met.{needs}")
    log.info(f"Permute fusion is {'off' if needs else 'on'}.{needs}")
    return replace(config, backend=replace(backend, permute_fusion="false" if needs else "true"))


def _unmet_needs_of_fusion(config: Config) -> list[str]:
    cann = npu.torch_npu().npu.utils.get_cann_version("CANN") if npu.has_routing_map_operators() else None
    needs = {
        "both routing-map operators, which this torch_npu lacks. Install its release 7.2 or later.": cann is None,
        f"CANN 8.3.RC1 or later, and this is {cann or 'older'}. Upgrade CANN.": cann is not None and _too_old(cann),
        "the all_to_all dispatcher under expert parallelism. Set parallel.dispatcher=all_to_all.": (
            config.layout.ep > 1 and config.parallel.dispatcher != "all_to_all"
        ),
        "padding where there is a capacity limit. Set moe.pad_to_capacity=true, or moe.capacity_factor=null.": (
            config.moe.capacity_factor is not None and not config.moe.pad_to_capacity
        ),
    }
    return [need for need, unmet in needs.items() if unmet]


def _too_old(cann: str) -> bool:
    """Than 8.3.RC1, which its test builds (8.3.T5) and alphas (8.3.RC1.alpha002) came before."""
    release = re.match(r"(\d+)\.(\d+)", cann)
    return not release or (int(release[1]), int(release[2])) < (8, 3) or cann.startswith(("8.3.T", "8.3.RC1.alpha"))
