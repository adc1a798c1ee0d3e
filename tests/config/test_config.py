import re
from dataclasses import MISSING, asdict, fields, is_dataclass

import pytest
from omegaconf import OmegaConf

from moe.commands.hydra_app import ROOT, compose
from moe.config.layout import Layout
from moe.config.limits import LIMITS
from moe.config.schema import Config
from moe.errors import UserError

OPTIONS = [f"{file.parent.name}={file.stem}" for file in sorted((ROOT / "conf").glob("*/*.yaml"))]


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_and_is_recorded_in_full(option):
    config = compose([option, "trainer.devices=2"])
    assert OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), asdict(config))) == config


def test_the_schemas_defaults_are_those_of_config_yaml():
    base = OmegaConf.load(ROOT / "conf" / "config.yaml")
    for group in (each for each in fields(Config) if is_dataclass(each.type) and each.name in base):
        for field in fields(group.type):
            if field.default is not MISSING and not OmegaConf.is_missing(base[group.name], field.name):
                assert base[group.name][field.name] == field.default


def test_a_family_picks_its_router_topk_and_balance():
    config = compose(["moe=deepseek_v3"])
    assert (config.router.score, config.router.scale, config.topk.groups, config.topk.keep_groups) == (
        "sigmoid",
        2.5,
        8,
        4,
    )
    assert (config.balance.aux_coeff, config.balance.scope, config.balance.bias_rate) == (1e-4, "sequence", 1e-3)


@pytest.mark.parametrize("family", ["glm45", "olmoe"])
def test_what_is_typed_wins(family):
    config = compose(["balance=none", "router=sqrtsoftplus", f"moe={family}", "topk=group_limited", "topk.k=4"])
    assert (config.balance.aux_coeff, config.balance.z_coeff, config.balance.bias_rate) == (0, 0, 0)
    assert (config.router.score, config.topk.groups, config.topk.k) == ("sqrtsoftplus", 8, 4)
    typed_over_recipe = compose(["recipe=small_gpu", "model=tiny", "optim.lr=0.5"])
    assert (typed_over_recipe.model.hidden, typed_over_recipe.optim.lr, typed_over_recipe.data.seq_len) == (
        128,
        0.5,
        1024,
    )


@pytest.mark.parametrize(
    ("overrides", "layout"),
    [
        ("", Layout(1, 1, 1, sharded=False)),
        ("parallel=fsdp", Layout(1, 1, 1, sharded=True)),
        ("trainer.devices=4", Layout(1, 4, 1, sharded=True)),
        ("parallel=hsdp trainer.devices=4", Layout(2, 2, 1, sharded=True)),
        ("parallel=hsdp trainer.devices=2 trainer.num_nodes=4", Layout(4, 2, 1, sharded=True)),
        ("parallel=ep trainer.devices=4", Layout(1, 4, 4, sharded=True)),
        ("parallel=ep parallel.ep=2 parallel.replicate=2 trainer.devices=8", Layout(2, 4, 2, sharded=True)),
    ],
)
def test_layouts(overrides, layout):
    assert compose(overrides.split()).layout == layout


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("balance.aux_coef=1", "balance.aux_coef is not a key here. Did you mean balance.aux_coeff"),
        ("lr=1", "Did you mean optim.lr"),
        ("+router.temperature=2", "router.temperature is not a key"),
        ("+extra=2", "extra is not a key"),
        ("moe=glm5", "moe=glm5 is unknown. Choose one of: deepseek_v3"),
        ("recipe=smok", "recipe=smok is unknown"),
        ("topk.k=many", "topk.k: Value 'many'"),
        ("topk.k=null", "topk.k"),
        ("topk.k", "Cannot read the override 'topk.k'"),
        ("~model.hidden", "model.hidden"),
        ("topk.k=0", "topk.k=0 must be"),
        ("topk.k=161", "topk.k=161 is more than moe.num_experts=160"),
        ("topk.groups=40 topk.keep_groups=1", "topk.k=8 is more than the 4 experts"),
        ("topk.groups=7", "topk.groups=7 does not divide moe.num_experts=160"),
        ("topk.keep_groups=2", "topk.keep_groups=2 is more than topk.groups=1"),
        ("moe=mixtral topk=group_limited", "topk.group_score_top=2 is more than the 1"),
        ("balance.aux_coeff=-0.1", "balance.aux_coeff=-0.1 must be"),
        ("balance.z_coeff=nan", "balance.z_coeff=nan must be"),
        ("balance.scope=batch", "Choose one of: micro_batch, sequence, global"),
        ("moe.activation_limit=3", "has no effect"),
        ("data.micro_batch=5", "data.micro_batch=5 does not divide the 16"),
        ("trainer.devices=3", "data.global_batch=16 does not divide among 3"),
        ("data.val_fraction=1", "data.val_fraction=1.0"),
        ("model.heads=3", "model.heads=3 does not divide"),
        ("model.kv_heads=3", "model.kv_heads=3 does not divide"),
        ("model.layers=1", "leaves no MoE layer"),
        ("model.rotary_fraction=0.1", "model.rotary_fraction=0.1"),
        ("optim.betas=[0.9]", "optim.betas"),
        ("trainer.precision=16-mixed", "Choose one of: auto, fp32, bf16"),
        ("trainer.keep_checkpoints=0", "trainer.keep_checkpoints=0"),
        ("parallel=hsdp", "parallel.replicate=2 does not divide the 1 rank"),
        ("parallel.ep=4 trainer.devices=2", "parallel.ep=4 does not divide the 2 rank"),
        ("parallel=ep moe.num_experts=10 trainer.devices=4", "parallel.ep=4 does not divide moe.num_experts=10"),
        ("moe.pad_to_capacity=true", "Set moe.capacity_factor"),
        ("moe.capacity_factor=0", "moe.capacity_factor=0"),
        ("backend.permute_fusion=yes", "Choose one of: auto, true, false"),
        ("seed=-1", "seed=-1"),
        ("model.layers=1000000000", "model.layers=1000000000 is above the limit of 1,024"),
        ("model.hidden=1000000000", "model.hidden=1000000000 is above the limit of 262,144"),
        ("model.rope_theta=1 model.yarn_factor=2", "model.rope_theta=1.0 must be above 1"),
        pytest.param(f"optim.lr={10**400}", "hundreds of digits", id="huge"),
        ("backend=mine", "type backend.name=mine"),
        ("router=mine", "type router.score=mine"),
        ("optim=mine", "type optim.name=mine"),
        ("logger=[csv,wand]", "logger=wand is unknown. Choose one of: csv"),
        ("logger.name=[csv,wand]", "logger.name=wand is unknown"),
        ("optim.momentum=0.9", "needs a plus: +optim.momentum="),
        ("optim.lr_scale.router=0.1", "needs a plus: +optim.lr_scale.router="),
        ("+optim.lr_scale.routers=0.1", "Choose one of: embedding"),
        ("optim.freeze=[[router]]", "must be a list of plain values"),
        ("optim.betas=0.9", "optim.betas=0.9 must be a list"),
        ("balance.losses=0.1", "as in +balance.losses.NAME=0.01"),
        ("+balance.losses.mine=0.1", "add plugins=[FILE]"),
        ("+balance.schedule.bias_rate=[900,1]", "must be pairs of a step and a factor"),
        ("callbacks.early_stopping.patience=5", "Choose that callback with callbacks=NAME"),
        ("+callbacks.mine.patience=5", "Add +callbacks.mine._target_="),
        ("trainer.max_time=1:30", "HH:MM:SS"),
        ("plugins=missing.py", "missing.py does not load"),
    ],
)
def test_mistakes_name_the_key(overrides, words):
    with pytest.raises(UserError) as error:
        compose(overrides.split())
    assert words in str(error.value) and len(str(error.value).splitlines()) <= 3


@pytest.mark.parametrize("key", LIMITS)
def test_every_limit_is_enforced_and_documented(key):
    with pytest.raises(UserError, match=f"{key}=.* is above the limit"):
        compose([f"++{key}={LIMITS[key] + 1}"])
    (row,) = re.findall(rf"^\| `{key}` \|.*at most ([\d,]+) \|", (ROOT / "docs/keys.md").read_text(), re.MULTILINE)
    assert row == f"{LIMITS[key]:,}"
