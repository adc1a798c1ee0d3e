"""Windows, sinks and the key-value cache."""

import pytest
import torch

from moe.kernels.policy import FUSED, PLAIN
from moe.model.attention.attending import KeyValueCache, attend, document_spans
from tests.model.test_decoder import build
from tests.support import assert_close

SCALE = 0.3
CASES = [(None, False, True), (5, False, False), (2, True, False), (7, True, True)]  # window, documents, sinks


def by_definition(query, key, value, sinks, documents, window):
    key, value = (each.double().repeat_interleave(query.shape[2] // key.shape[2], 2) for each in (key, value))
    places = torch.arange(query.shape[1], device=query.device)
    distance = places[:, None] - places
    seen = (distance >= 0) & (distance < (window or len(places))) & (documents[:, :, None] == documents[:, None, :])
    weights = (torch.einsum("bqhd,bkhd->bhqk", query.double(), key) * SCALE).exp() * seen[:, None]
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", weights / total, value).flatten(2)


def check(device, window, packed, has_sinks, dtype=torch.bfloat16, kernels=FUSED, tolerance=1e-2):
    shapes = {"query": (2, 45, 4, 16), "key": (2, 45, 2, 16), "value": (2, 45, 2, 16)} | (
        {"sinks": 4} if has_sinks else {}
    )
    leaves = {name: torch.randn(shape).to(device, dtype).requires_grad_() for name, shape in shapes.items()}
    documents = (torch.arange(45) >= torch.tensor([[3], [30]])).long().to(device) * packed
    inputs, sinks = [leaves[name] for name in ("query", "key", "value")], leaves.get("sinks")
    assert kernels.documents(inputs[0], inputs[2]) == kernels.allowed
    ours = attend(*inputs, document_spans(documents) if packed else None, kernels, SCALE, window=window, sinks=sinks)
    upstream = torch.randn_like(ours)
    results = [
        dict(
            zip(
                ("output", *leaves),
                (each, *torch.autograd.grad(each, [*leaves.values()], upstream.to(each.dtype))),
                strict=True,
            )
        )
        for each in (ours, by_definition(*inputs, sinks, documents, window))
    ]
    assert_close(*results, tolerance)


@pytest.mark.parametrize("case", CASES)
def test_plain_attention_equals_the_definition(case):
    check(torch.device("cpu"), *case, torch.float32, PLAIN, 1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "model.sliding_window=3 model.sliding_layers=[0,2] model.attention_sinks=true",
        "model.kv_rank=16 model.qk_norm=none model.qkv_bias=false model.kv_heads=null",
    ],
)
def test_cached_tokens_give_the_logits_of_the_whole_text(overrides):
    decoder, tokens, cache = build(*overrides.split()), torch.randint(256, (2, 12)), KeyValueCache()
    parts = [decoder(part, cache=cache).logits for part in tokens.split([4, 1, 6, 1], 1)]
    assert_close(torch.cat(parts, 1), decoder(tokens).logits)
