import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe import MoEConfig, MoELayer, TopKConfig
from moe.routing.capacity import expert_capacity, over_capacity
from tests.support import assert_close


@pytest.mark.parametrize(
    ("tokens", "factor", "capacity"), [(40, 1.0, 10), (40, 1.1, 11), (41, 1.0, 11), (40, 99, 40), (0, 1, 0)]
)
def test_capacity(tokens, factor, capacity):
    assert expert_capacity(tokens, 2, MoEConfig(num_experts=8, capacity_factor=factor)) == capacity


@pytest.mark.parametrize("drop_by", ["score", "position"])
@given(st.integers(0, 30), st.integers(1, 8), st.integers(0, 2**16))
def test_equals_queueing_by_hand(device, drop_by, tokens, capacity, seed):
    torch.manual_seed(seed)
    ids = torch.rand(tokens, 5).argsort(-1)[:, :2].masked_fill(torch.rand(tokens, 1) < 0.2, 5)
    weights = torch.randint(4, ids.shape) / 4  # many ties
    expected = torch.zeros_like(ids, dtype=torch.bool)
    for expert in range(5):
        queue = [tuple(slot) for slot in (ids == expert).nonzero().tolist()]
        queue.sort(key=lambda slot: -weights[slot] if drop_by == "score" else 0)
        for slot in queue[capacity:]:
            expected[slot] = True
    config = MoEConfig(num_experts=5, drop_by=drop_by)
    assert torch.equal(over_capacity(ids.to(device), weights.to(device), capacity, config).cpu(), expected)


@pytest.mark.parametrize("backend", ["reference", "grouped_mm"])
@pytest.mark.parametrize("pad", [False, True])
def test_a_dropped_slot_adds_nothing_but_still_counts_as_load(backend, pad):
    def build(**capacity):
        torch.manual_seed(0)
        return MoELayer(16, 8, moe=MoEConfig(num_experts=6, **capacity), topk=TopKConfig(k=2), backend=backend)

    limited, free, hidden = build(capacity_factor=0.75, pad_to_capacity=pad), build(), torch.randn(24, 16)
    output, stats = limited(hidden)
    assert stats.dropped.sum() == (stats.counts - 6).clamp(min=0).sum() > 0

    free.router.register_forward_hook(
        lambda _, __, routing: routing._replace(weights=routing.weights * ~stats.dropped[0])
    )
    expected, free_stats = free(hidden)
    assert torch.equal(stats.counts, free_stats.counts)
    assert_close(output, expected)
    for result in (output, expected):
        result.square().sum().backward()
    assert_close(*({name: each.grad for name, each in layer.named_parameters()} for layer in (limited, free)))
