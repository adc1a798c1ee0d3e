import pytest
import torch

from moe.commands.hydra_app import compose
from moe.config.optim import ROLES
from moe.model.decoder import Decoder
from moe.model.initialization import initialize
from moe.model.roles import described_parameters
from tests.support import SMALL, assert_close


def build(*overrides, seed=0):
    decoder = Decoder(compose([*SMALL, *overrides]), vocab_size=256)
    initialize(decoder, seed, std=0.05)
    return decoder


def test_initial_weights():
    first, again, other = (build(seed=seed).state_dict() for seed in (0, 0, 1))
    for name, tensor in first.items():
        assert torch.equal(tensor, again[name])
        if tensor.ndim == 1:
            assert (tensor == (0 if name.endswith("bias") else 1)).all()
        else:
            assert not torch.equal(tensor, other[name]) and abs(tensor.std() / 0.05 - 1) < 0.15
    experts = torch.cat([tensor.flatten(1) for name, tensor in first.items() if name.endswith("experts.down_proj")])
    assert len(experts.unique(dim=0)) == len(experts) == 32


def test_active_parameters_are_those_that_one_token_reaches():
    decoder = build()
    decoder(torch.tensor([[7]])).logits.square().sum().backward()
    reached = 0
    for name, parameter in decoder.named_parameters():
        if ".experts." in name:
            reached += parameter.grad.flatten(1).any(1).sum() * parameter[0].numel()
        elif not name.startswith(("embed_tokens", "lm_head")):
            reached += parameter.numel()
    assert decoder.parameter_counts()[1] == reached


def test_a_token_sees_only_earlier_ones():
    decoder, tokens = build(), torch.randint(256, (2, 12))
    assert_close(decoder(tokens[:, :5]).logits, decoder(tokens).logits[:, :5])


@pytest.mark.parametrize(
    "overrides", ["", "model.kv_rank=16 model.qk_norm=none model.qkv_bias=false model.kv_heads=null"]
)
def test_packed_documents_give_the_logits_of_each_alone(overrides):
    decoder, tokens = build(*overrides.split()), torch.randint(256, (2, 12))
    documents = (torch.arange(12) >= torch.tensor([[5], [9]])).long()
    positions = torch.arange(12) - documents * torch.tensor([[5], [9]])
    packed = decoder(tokens, positions=positions, documents=documents).logits
    for row, cut in enumerate((5, 9)):
        assert_close(
            packed[row], torch.cat([decoder(part[None]).logits[0] for part in tokens[row].tensor_split([cut])])
        )


def test_every_parameter_has_a_role():
    roles = {each.name: each.role for each in described_parameters(build("moe.linear_bias=true"))}
    assert set(roles.values()) == set(ROLES)
    expected = {
        "layers.0.self_attn.q_norm.weight": "norm",
        "layers.0.self_attn.q_proj.bias": "attention",
        "layers.0.mlp.up_proj.weight": "dense_mlp",
        "layers.1.mlp.router.gate.weight": "router",
        "layers.1.mlp.experts.down_proj_bias": "experts",
        "layers.1.mlp.shared_experts.up_proj.weight": "shared_experts",
    }
    assert roles.items() >= expected.items()
