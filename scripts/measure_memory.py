"""The GPU's peak memory over three steps, against `moe plan`: python scripts/measure_memory.py [overrides]"""

import sys
from dataclasses import replace
from typing import Any

import torch
from lightning import Callback, Trainer

from moe.commands.hydra_app import compose
from moe.data.corpus import load_corpus
from moe.data.stream import TokenStream
from moe.training.hardware import settle_backend, settle_device
from moe.training.module import LanguageModel
from moe.training.planning.plan import GIB, make_plan
from moe.training.strategy import build_trainer


class _StopAfterThree(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        trainer.should_stop = module.step == 3


def main() -> None:
    config = compose(sys.argv[1:])
    config = settle_backend(settle_device(replace(config, trainer=replace(config.trainer, accelerator="cuda"))))
    module = LanguageModel(config, TokenStream(load_corpus(config.data), config))
    build_trainer(config, [_StopAfterThree()]).fit(module)
    estimate, peak = (
        make_plan(config, module.decoder.lm_head.out_features).memory.total,
        torch.cuda.max_memory_allocated(),
    )
    print(f"{torch.cuda.get_device_name()}, backend={config.backend.name}: peak {peak / GIB:.1f} GiB, ", end="")
    print(f"estimate {estimate / GIB:.1f} GiB ({estimate / peak - 1:+.1%})")


if __name__ == "__main__":
    main()
