import torch

from moe.commands.hydra_app import compose
from moe.model.decoder import Decoder
from moe.model.initialization import initialize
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
