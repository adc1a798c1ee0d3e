"""Hash routing, against transformers' DeepSeek-V4 router."""

import pytest
import torch

import moe
from moe import RouterConfig, TopKConfig
from moe.commands.main import main
from moe.routing.hashing import HashTable
from moe.runs.checkpoint import TensorReader
from moe.runs.paths import checkpoint_path
from tests.support import assert_close, train, without_timing

TABLE = "model.layers.1.mlp.router.table.expert_ids"


def hash_layer(table):
    router, topk = RouterConfig(score="sqrtsoftplus", scale=1.5), TopKConfig(k=3)
    return moe.MoELayer(16, 8, moe=moe.MoEConfig(num_experts=8), topk=topk, router=router, table=table)


def test_the_layer_equals_transformers():
    v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    sizes = {"hidden_size": 16, "vocab_size": 50, "n_routed_experts": 8, "num_experts_per_tok": 3}
    theirs = v4.DeepseekV4HashRouter(v4.DeepseekV4Config(**sizes, routed_scaling_factor=1.5))
    ours = hash_layer(HashTable(50, 8, 3, seed=0))
    ours.router.selection_bias.normal_()  # which must not matter
    theirs.load_state_dict({"weight": ours.router.gate.weight, "tid2eid": ours.router.table.expert_ids})
    hidden, tokens, upstream = torch.randn(2, 9, 16), torch.randint(50, (2, 9)), torch.randn(18, 3)

    _, stats, _, weights = ours(hidden, token_ids=tokens, with_routing=True)
    _, expected, ids = theirs(hidden, tokens)
    assert torch.equal(stats.expert_ids.flatten(0, 1), ids) and not stats.aux_loss().requires_grad
    assert_close(weights, expected)
    (gradient,) = torch.autograd.grad(weights, ours.router.gate.weight, upstream)
    assert_close(gradient, torch.autograd.grad(expected, theirs.weight, upstream)[0])
    mask = torch.rand(2, 9) < 0.7
    assert_close(ours(hidden, mask, token_ids=tokens.masked_fill(~mask, -100))[1].expert_ids[mask], ids[mask.flatten()])
    with pytest.raises(ValueError, match="Pass token_ids"):
        ours(hidden)


@pytest.mark.parametrize(("vocabulary", "experts", "k"), [(257, 160, 8), (1000, 256, 6), (50, 7, 5), (3, 4, 4)])
def test_the_table_is_even_and_gives_no_token_an_expert_twice(vocabulary, experts, k):
    ids = HashTable(vocabulary, experts, k, seed=1).expert_ids
    assert (ids.sort().values.diff() > 0).all()
    loads = torch.nn.functional.one_hot(ids, experts).sum(1).cumsum(0)  # of the first so many ids
    assert (loads.amax(1) - loads.amin(1)).max() <= 1


def test_a_run_stores_its_table_and_leaves_that_layer_without_a_bias(tmp_path):
    settings = "moe.hash_layers=1", "balance=quantile", "trainer.checkpoint_every=2", "trainer.precision=bf16"
    rows = train(tmp_path / "whole", *settings)
    assert rows[-1]["bias_range/layer_1"] == 0 < rows[-1]["bias_range/layer_2"]
    stored = TensorReader(checkpoint_path(tmp_path / "whole", 4)).read(TABLE).long()
    assert torch.equal(stored, HashTable(len(stored), 16, 8, seed=1).expert_ids)

    with pytest.MonkeyPatch.context() as patch:  # as if another release dealt otherwise
        patch.setattr(HashTable, "reset_parameters", lambda table: table.expert_ids.zero_())
        resumed = train(tmp_path / "rest", *settings, f"resume={checkpoint_path(tmp_path / 'whole', 2)}")
        first, second = (layer.router for layer in moe.load_model(tmp_path / "whole").moe_layers())
    assert without_timing(resumed) == without_timing(rows)
    assert torch.equal(first.table.expert_ids, stored) and second.table is None
    with pytest.raises(SystemExit, match=r"cannot express:\n  moe.hash_layers=1"):
        main(["export", str(tmp_path / "whole"), str(tmp_path / "out")])


def test_more_hash_layers_than_moe_layers_are_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"moe.hash_layers=3 is more than the 2 MoE layers"):
        train(tmp_path, "moe.hash_layers=3")


def test_verify_passes(device, capsys):
    main(["verify", "moe=deepseek_v4", "moe.hash_layers=2", f"trainer.accelerator={device.type}"])
    assert "share of slots rerouted" in capsys.readouterr().out
