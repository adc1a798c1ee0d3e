"""Adapters in the format of PEFT, which must compute our logits in every family."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from moe.commands.hydra_app import compose
from moe.errors import UserError
from moe.hub.adapter import write_adapter
from moe.hub.reading import HubModel
from moe.model.lora.adapters import base_names
from moe.training.building import materialize, outline_decoder
from moe.training.resolve import resolve
from tests.hub.releases import TOKENS, opened, saved
from tests.support import assert_close, relative_error


def adapted(folder, variant, overrides):
    """Our logits with random adapters on a tiny release in `folder`/base. PEFT's files go to `folder`/adapter."""
    saved(variant, folder / "base")
    settings = f"init_from={folder}/base data.tokenizer=bytes trainer.accelerator=cpu lora.rank=3 lora.alpha=5"
    config, base = resolve(compose(f"{settings} {overrides}".split())), HubModel(str(folder / "base"))
    decoder = outline_decoder(config, 260)
    materialize(decoder, config, torch.device("cpu"), None, base)
    frozen = base_names(decoder, config.lora)
    trained = {name: tensor for name, tensor in decoder.state_dict().items() if name not in frozen}
    for name, tensor in trained.items():
        if base.family.has_selection_bias or config.balance.bias_rate or "selection_bias" not in name:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    (folder / "adapter").mkdir()
    write_adapter(folder / "adapter", base.architecture, config.lora, trained, None, base.model_type, base.source)
    return decoder(TOKENS).logits


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize(
    ("variant", "overrides"),
    [
        *((name, "") for name in ("glm4_moe", "glm4_moe_lite", "deepseek_v3", "qwen3_moe stretched", "qwen2_moe")),
        *((name, "") for name in ("mixtral", "olmoe", "granitemoe", "gpt_oss", "llama")),
        ("glm4_moe", "lora.roles=[dense_mlp,shared_experts] lora.unfreeze=[router,norm,embedding,head]"),
        ("granitemoe", "lora.roles=experts lora.unfreeze=router"),
        ("mixtral", "lora.roles=attention lora.unfreeze=router"),
        ("gpt_oss", "lora.unfreeze=router"),
    ],
)
def test_peft_computes_our_logits(tmp_path, variant, overrides):
    ours, base = adapted(tmp_path, variant, overrides), opened(tmp_path / "base")
    assert relative_error(base(TOKENS).logits, ours) > 0.1
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(theirs(TOKENS).logits, ours)
    assert_close(theirs.merge_and_unload()(TOKENS).logits, ours)
    by_itself = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", experts_implementation="eager")
    assert_close(by_itself(TOKENS).logits, ours)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("lora.roles=experts lora.unfreeze=attention", "no place for lora.unfreeze=attention"),
        ("lora.unfreeze=embedding", "untie"),
        ("lora.unfreeze=router balance=bias", "has no selection bias"),
    ],
)
def test_what_peft_cannot_hold_is_refused(tmp_path, overrides, words):
    with pytest.raises(UserError, match=words):
        adapted(tmp_path, "granitemoe", overrides)
