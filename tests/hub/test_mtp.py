"""The layers of multi-token prediction that releases store after the last one."""

import pytest
import torch
from transformers.modeling_layers import MtpLayer

from moe.commands.hydra_app import compose
from moe.errors import UserError
from moe.hub.reading import HubModel
from moe.model.decoder import Decoder
from moe.model.weights import load_weights
from moe.training.launch.console import configure_console
from tests.hub.releases import TOKENS, edit_json, edit_tensors, export, saved, tensors_in
from tests.support import assert_close, train

LAYER = "model.layers.2."


def with_mtp(variant, folder):
    """The model, and transformers' module for its further layer."""
    theirs, donor = saved(variant, folder / "in"), saved(variant, folder / "donor")
    block = donor.model.layers[1]
    layer = MtpLayer(theirs.config, lambda config, index: block, type(block.input_layernorm), 0)
    own = {name: each.normal_(0.5, 0.15) for name, each in layer.state_dict().items() if "mtp_block" not in name}
    own["shared_head.norm.weight"] = own.pop("post_norm.weight")
    own["eh_proj.weight"] -= 0.5
    own |= {"embed_tokens.weight": theirs.model.embed_tokens.weight, "shared_head.head.weight": theirs.lm_head.weight}
    for name, tensor in tensors_in(folder / "donor").items():
        own |= {name.removeprefix("model.layers.1."): tensor} if name.startswith("model.layers.1.") else {}
    edit_tensors(folder / "in", {LAYER + name: tensor.detach() for name, tensor in own.items()})
    edit_json(folder / "in/config.json", {"num_nextn_predict_layers": 1})
    return theirs, layer


@pytest.mark.parametrize("variant", ["glm4_moe", "glm4_moe_lite", "deepseek_v3"])
def test_the_released_layer_predicts_what_it_does_in_transformers_and_is_exported_again(tmp_path, variant):
    theirs, layer = with_mtp(variant, tmp_path)
    ours = Decoder(compose([f"init_from={tmp_path}/in", "data.tokenizer=bytes", "model.mtp_depth=1"]), 260)
    load_weights(ours, HubModel(f"{tmp_path}/in"))

    hidden, positions = theirs.model(TOKENS[:, :-1]).last_hidden_state, torch.arange(1, 23)[None]
    causal = torch.full((1, 1, 22, 22), -torch.inf).triu(1)
    rotary = theirs.model.rotary_emb(hidden, positions)
    expected = theirs.lm_head(layer(theirs.model.embed_tokens(TOKENS[:, 1:]), hidden, rotary, causal, positions, None))
    assert_close(ours(TOKENS).mtp_logits[0][:, :-1], expected)
    assert_close(tensors_in(export(tmp_path / "in", tmp_path / "out")), tensors_in(tmp_path / "in"), 0)


def test_it_is_trained_only_when_asked_for(tmp_path, capsys):
    with_mtp("glm4_moe", tmp_path)
    start, before = [f"init_from={tmp_path}/in", "data.tokenizer=bytes"], tensors_in(tmp_path / "in")
    configure_console()
    assert compose(start).model.mtp_depth == 0 and "model.mtp_depth=1 loads it" in "".join(capsys.readouterr())
    with pytest.raises(UserError, match=r"model.mtp_depth=2, but .* has 1 layer"):
        compose([*start, "model.mtp_depth=2"])

    assert train(tmp_path / "run", *start, "model.mtp_depth=1", "trainer.max_steps=1")[0]["train/mtp_loss"] > 0
    after = tensors_in(export(tmp_path / "run", tmp_path / "out"))
    assert after.keys() == before.keys()
    assert 0 < (after[f"{LAYER}eh_proj.weight"] - before[f"{LAYER}eh_proj.weight"]).abs().max() < 0.02
    assert torch.equal(after[f"{LAYER}shared_head.head.weight"], after["lm_head.weight"])
    depths = [compose([f"init_from={tmp_path}/run", *more]).model.mtp_depth for more in ([], ["model.mtp_depth=0"])]
    assert depths == [1, 0]


def test_it_is_part_of_the_base_of_adapters(tmp_path, capsys):
    with_mtp("glm4_moe", tmp_path)
    base, run = tmp_path / "in", tmp_path / "run"
    train(run, f"init_from={base}", "data.tokenizer=bytes", "model.mtp_depth=1", "lora.rank=2", "trainer.max_steps=1")
    before, after = tensors_in(base), tensors_in(export(run, tmp_path / "out"))
    assert torch.equal(after[f"{LAYER}enorm.weight"], before[f"{LAYER}enorm.weight"])
    assert not torch.equal(after[f"{LAYER}self_attn.q_proj.weight"], before[f"{LAYER}self_attn.q_proj.weight"])
    export(run, tmp_path / "adapter", "--adapter")
    assert "model.mtp_depth=1 trained is left out" in capsys.readouterr().out

    for norm, words in ((torch.ones(48), "has other weights"), (None, "lacks the multi-token prediction")):
        edit_tensors(base, {f"{LAYER}enorm.weight": norm})
        with pytest.raises(SystemExit, match=words):
            export(run, tmp_path / "other")


def test_part_of_a_layer_is_left_out_and_reported(tmp_path, capsys):
    saved("glm4_moe", tmp_path / "in")
    edit_tensors(tmp_path / "in", {f"{LAYER}eh_proj.weight": torch.ones(3)})
    assert f"{LAYER}eh_proj.weight" not in tensors_in(export(tmp_path / "in", tmp_path / "out"))
    assert f"multi-token prediction: {LAYER}eh_proj.weight" in "".join(capsys.readouterr())
    with pytest.raises(UserError, match="has 0 layer"):
        compose([f"init_from={tmp_path}/in", "data.tokenizer=bytes", "model.mtp_depth=1"])
