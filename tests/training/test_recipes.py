import math
from collections import Counter
from dataclasses import replace

import pytest

from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.errors import UserError
from moe.plan.plan import GIB, make_plan
from tests.support import ROOT, assert_close, train

# transformers' counts for these architectures, without multi-token prediction.
PARAMETERS = {
    "glm45_355b": 352_797_814_784,
    "glm45_air": 106_852_245_504,
    "glm45_air_128k": 106_852_245_504,
    "deepseek_v3": 671_026_404_352,
    "qwen3_30b": 30_532_122_624,
    "mixtral_8x7b": 46_702_792_704,
    "olmoe_1b_7b": 6_919_161_856,
    "glm45_2b": 2_260_101_120,
    "olmoe_6l": 2_723_465_216,
}
SWEEPS = {"sweep_aux_coeff": 12, "sweep_balance": 18, "sweep_groups": 9, "sweep_router": 9}
FROM_A_MODEL = ("continue_pretraining", "finetune", "finetune_lora")
FROM_SCRATCH = sorted({file.stem for file in (ROOT / "recipes").glob("*.yaml")} - {*FROM_A_MODEL, *SWEEPS})
SHRUNK = (
    "model.vocab_size=320 model.layers=2 model.dense_layers=1 model.dense_width=32 model.heads=2 model.kv_heads=null "
    "data.global_batch=2 data.micro_batch=1 trainer.max_steps=1 trainer.devices=1 trainer.num_nodes=1 parallel.ep=1 "
    "parallel.cp=1 parallel.fsdp=false"
)


@pytest.mark.parametrize("recipe", PARAMETERS)
def test_has_the_released_size_and_fits_as_documented(recipe):
    fused, sonic, unfused = (
        make_plan(config, config.model.vocab_size)
        for backend in ("triton", "sonicmoe", "grouped_mm")
        for config in [compose([f"recipe={recipe}", "trainer.accelerator=cuda", f"backend={backend}"])]
    )
    assert fused.params_total - sum(each.numel() for each in fused.decoder.mtp.parameters()) == PARAMETERS[recipe]
    assert fused.fits(80 * GIB) and sonic.fits(80 * GIB) and unfused.fits(80 * GIB)
    (row,) = (line for line in (ROOT / "docs/recipes.md").read_text().splitlines() if line.startswith(f"| `{recipe}`"))
    assert row.endswith(f"| {fused.memory.total / GIB:.0f} | {unfused.memory.total / GIB:.0f} |")


@pytest.mark.parametrize("recipe", FROM_SCRATCH)
def test_trains_when_shrunk(tmp_path, recipe):
    (row,) = train(tmp_path, f"recipe={recipe}", *SHRUNK.split())
    assert_close(row["train/loss"], math.log(320), 0.02)


def test_a_full_size_recipes_tuning_gives_way(tmp_path):
    def tuning(*overrides):
        config = compose(["recipe=glm45_355b", *overrides])
        return config.data.tokenizer, config.model.mtp_depth, config.parallel.pp

    assert tuning() == ("zai-org/GLM-4.5-Base", 1, 16)
    assert tuning("trainer.num_nodes=1", "model.vocab_size=320") == ("bytes", 1, 1)
    with pytest.raises(UserError, match=r"parallel\.pp=16"):
        tuning("trainer.num_nodes=1", "parallel.pp=16")
    train(tmp_path, "trainer.max_steps=1")
    assert tuning(f"init_from={tmp_path}") == tuning(f"resume={tmp_path}") == ("bytes", 0, 1)


@pytest.mark.parametrize("recipe", SWEEPS)
@pytest.mark.slow
def test_a_sweep_has_three_seeds_of_settings_that_differ(tmp_path, monkeypatch, recipe):
    configs = []
    monkeypatch.setattr("moe.training.launch.ranks.launch", lambda work, config, isolate: configs.append(config))
    main(["train", f"recipe={recipe}", f"hydra.sweep.dir={tmp_path}"])
    settings = Counter(repr(replace(config, seed=0)) for config in configs)
    assert len(set(map(repr, configs))) == SWEEPS[recipe] and set(settings.values()) == {3}


@pytest.mark.parametrize("recipe", ["shakespeare", "shakespeare_muon"])
def test_shakespeare_keeps_to_the_budget_of_nanogpts_cpu_recipe(recipe):
    config = compose([f"recipe={recipe}"])
    assert make_plan(config, 256).params_active <= 800_000 and config.data.max_val_tokens is None
    assert config.trainer.max_steps * config.data.global_batch * config.data.seq_len <= 1_536_000


@pytest.mark.parametrize("recipe", FROM_A_MODEL)
def test_continued_training_asks_for_its_checkpoint(recipe):
    with pytest.raises(UserError, match="init_from"):
        compose([f"recipe={recipe}"])
