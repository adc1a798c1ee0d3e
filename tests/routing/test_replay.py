"""Experts that come from a record."""

import pytest
import torch

import moe
from moe.commands.main import main
from tests.support import assert_close, relative_error, train


def small_layer():
    return moe.MoELayer(16, 8, moe=moe.MoEConfig(num_experts=6), topk=moe.TopKConfig(k=2))


@pytest.mark.parametrize("wrong", [-1, 6, 2**40])
def test_an_id_out_of_range_is_refused_except_at_padding(device, wrong):
    layer, hidden = small_layer().to(device), torch.randn(5, 16, device=device)
    mask = torch.arange(5, device=device) != 3
    expected, stats = layer(hidden, mask)
    ids = stats.expert_ids[0].masked_fill(~mask[:, None], wrong)
    assert_close(layer(hidden, mask, expert_ids=ids)[0], expected)
    with pytest.raises(ValueError, match=f"holds {wrong} for a real token, and the experts are 0 to 5"):
        layer(hidden, expert_ids=ids)
    with pytest.raises(ValueError, match="must be integers"):
        layer(hidden, mask, expert_ids=ids.float())


def test_a_compiled_layer_takes_given_experts_as_one_graph():
    layer, hidden, ids = small_layer(), torch.randn(5, 16), torch.rand(5, 6).argsort()[:, :2].int()
    torch._dynamo.maybe_mark_dynamic(hidden, 0)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(compiled(hidden, expert_ids=ids)[0], layer(hidden, expert_ids=ids)[0])


def test_a_loaded_model_replays_a_record_as_transformers_would(tmp_path):
    transformers = pytest.importorskip("transformers")
    train(tmp_path / "run", "model.init_std=0.2")
    main(["export", str(tmp_path / "run"), str(tmp_path / "hub"), "--dtype", "float32"])
    ours, theirs = moe.load_model(tmp_path / "run"), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hub")
    tokens, record = torch.randint(256, (2, 7)), torch.rand(14, 3, 16).argsort()[..., :8].int()

    def forced(ids):
        def hook(gate, inputs, output):
            scores = output[0].sigmoid().gather(1, ids)
            return output[0], 2.5 * scores / scores.sum(1, keepdim=True), ids

        return hook

    for layer in (1, 2):  # the first is dense
        theirs.model.layers[layer].mlp.gate.register_forward_hook(forced(record[:, layer].long()))
    expected = theirs(tokens).logits
    for given in (record[:, 1:], record, record[:, 1:].unflatten(0, (2, 7)), record.numpy()):
        assert_close(ours(tokens, expert_ids=given), expected)
    assert relative_error(ours(tokens), expected) > 0.01
    with pytest.raises(ValueError, match=r"\[14, 2, 8\] or \[2, 7, 2, 8\] here, but got \[13, 3, 8\]"):
        ours(tokens, expert_ids=record[1:])
    with pytest.raises(ValueError, match="names an expert twice"):
        ours(tokens, expert_ids=torch.zeros_like(record))
