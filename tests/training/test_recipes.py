import math

import pytest

from moe.commands.hydra_app import compose
from moe.config.errors import UserError
from moe.training.planning.plan import GIB, make_plan
from tests.support import ROOT, assert_close, train

# transformers' counts for these architectures, without multi-token prediction.
PARAMETERS = {
    "glm45_355b": 352_797_814_784,
    "glm45_air": 106_852_245_504,
    "deepseek_v3": 671_026_404_352,
    "qwen3_30b": 30_532_122_624,
    "mixtral_8x7b": 46_702_792_704,
    "olmoe_1b_7b": 6_919_161_856,
    "glm45_2b": 2_260_101_120,
    "olmoe_6l": 2_723_465_216,
}
FROM_SCRATCH = sorted({file.stem for file in (ROOT / "recipes").glob("*.yaml")} - {"continue_pretraining"})
SHRUNK = (
    "model.vocab_size=320 model.layers=2 model.dense_layers=1 model.dense_width=32 model.heads=2 model.kv_heads=null "
    "data.global_batch=2 data.micro_batch=1 trainer.max_steps=1 trainer.devices=1 trainer.num_nodes=1 parallel.ep=1 "
    "parallel.fsdp=false"
)


@pytest.mark.parametrize("recipe", PARAMETERS)
def test_has_the_released_size_and_fits_as_documented(recipe):
    fused, unfused = (
        make_plan(config, config.model.vocab_size)
        for backend in ("sonicmoe", "grouped_mm")
        for config in [compose([f"recipe={recipe}", "trainer.accelerator=cuda", f"backend={backend}"])]
    )
    assert fused.params_total == PARAMETERS[recipe]
    assert fused.fits(80 * GIB) and unfused.fits(80 * GIB)
    (row,) = (line for line in (ROOT / "docs/recipes.md").read_text().splitlines() if line.startswith(f"| `{recipe}`"))
    assert row.endswith(f"| {fused.memory.total / GIB:.0f} | {unfused.memory.total / GIB:.0f} |")


@pytest.mark.parametrize("recipe", FROM_SCRATCH)
def test_trains_when_shrunk(tmp_path, recipe):
    (row,) = train(tmp_path, f"recipe={recipe}", *SHRUNK.split())
    assert_close(row["train/loss"], math.log(320), 0.02)


def test_continued_training_asks_for_its_checkpoint():
    with pytest.raises(UserError, match="init_from"):
        compose(["recipe=continue_pretraining"])
