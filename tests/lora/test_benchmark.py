import importlib

import pytest

from moe.commands.hydra_app import compose
from moe.training.launch.devices import resolve_device
from tests.support import ROOT, assert_close, train

TINY = (
    "model.layers=1 model.hidden=32 model.heads=2 model.kv_heads=1 model.head_dim=16 model.expert_width=16 "
    "moe.num_experts=16 model.vocab_size=320 data.seq_len=16 trainer.accelerator=cpu trainer.log_every=4"
)


def test_the_peer_trains_what_we_do(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    benchmark = importlib.import_module("benchmark_lora")
    overrides = f"{benchmark.SETTING} {TINY}".split()
    theirs = next(benchmark.peft_rows("grouped_mm", resolve_device(compose(overrides))))
    assert_close(theirs["train/loss"], train(tmp_path, *overrides)[-1]["train/loss"], 0.02)
    with pytest.raises(SystemExit, match="do not compare"):
        benchmark.peft_rows("grouped_mm", resolve_device(compose([*overrides, "lora.roles=attention"])))
