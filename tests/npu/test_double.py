import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.npu.double import INDEX_LIMIT, ContractError, make_module
from tests.npu.double import npu_grouped_matmul as grouped_matmul
from tests.npu.double import npu_moe_token_permute as permute
from tests.npu.double import npu_moe_token_permute_with_routing_map as map_permute
from tests.npu.double import npu_moe_token_unpermute as unpermute
from tests.npu.double import npu_moe_token_unpermute_with_routing_map as map_unpermute
from tests.npu.double import npu_swiglu as swiglu


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def huge(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


TOKENS = torch.tensor([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]])
IDS = torch.tensor([[2, 0], [1, 2], [0, 1]])
WEIGHTS = torch.tensor([[0.5, 0.25], [2.0, 4.0], [3.0, 5.0]])
MAP = torch.zeros(3, 3, dtype=torch.bool).scatter(1, IDS, True)
DENSE = torch.zeros(3, 3).scatter(1, IDS, WEIGHTS)
ROWS = TOKENS[[0, 2, 1, 2, 0, 1]]
X, W, DY, ENDS = randn(6, 4), randn(3, 4, 5), randn(6, 5), torch.tensor([2, 2, 6])


@pytest.mark.parametrize(("kept", "count"), [(None, 6), (0, 6), (4, 4), (9, 6), (-1, 5)])
def test_permute_returns_the_destination_of_each_choice(kept, count):
    rows, index = permute(TOKENS, IDS, kept)
    assert_close(rows, ROWS[:count])
    assert_close(index, int32([4, 0, 2, 5, 1, 3]))


def test_unpermute_sums_only_with_probs():
    rows, index = permute(TOKENS, IDS)
    assert_close(unpermute(rows, index), TOKENS.repeat_interleave(2, 0))
    assert_close(unpermute(rows, index, WEIGHTS), TOKENS * WEIGHTS.sum(1, keepdim=True))


@pytest.mark.parametrize("routing_map", [MAP, MAP.to(torch.int8)])
def test_dropless_map_counts_choices_by_ascending_expert(routing_map):
    rows, probs, index = map_permute(TOKENS, routing_map, probs=DENSE, num_out_tokens=6)
    assert_close(rows, ROWS)
    assert_close(probs, torch.tensor([0.25, 3, 2, 5, 0.5, 4]))
    assert_close(index, int32([0, 4, 2, 5, 1, 3]))
    assert_close(map_unpermute(rows, index, [3, 2]), 2 * TOKENS)


@pytest.mark.parametrize(("capacity", "sources"), [(3, [0, 2, 1, 1, 2, 0, 0, 1, 2]), (1, [0, 1, 0])])
def test_padded_map_returns_the_source_of_each_slot(capacity, sources):
    rows, probs, index = map_permute(TOKENS, MAP, num_out_tokens=3 * capacity, drop_and_pad=True)
    assert_close(index, int32(sources))
    assert_close(rows, TOKENS[sources])
    assert probs is None


def test_padding_leaks_unless_probs_are_applied():
    rows, _, index = map_permute(TOKENS, MAP, num_out_tokens=9, drop_and_pad=True)
    assert_close(map_unpermute(rows, index, [3, 2], drop_and_pad=True), 3 * TOKENS)


def test_an_unused_slot_adds_nothing():
    routing_map = MAP.clone()
    routing_map[0, 2] = False
    rows = ROWS.index_fill(0, torch.tensor(4), torch.nan)
    out = map_unpermute(rows, int32([0, -1, 2, 5, 1, 3]), [3, 2], probs=DENSE, routing_map=routing_map)
    assert_close(out, TOKENS * torch.tensor([[0.25], [6], [8]]))


@pytest.mark.parametrize(
    ("pair", "early"), [("index", False), ("dropless", False), ("dropless", True), ("pad", False), ("pad", True)]
)
def test_a_round_trip_has_the_values_and_gradients_of_the_dense_formula(pair, early):
    tokens, weights = TOKENS.clone().requires_grad_(), WEIGHTS.clone().requires_grad_()
    gains = torch.tensor([2.0, -3.0, 7.0])  # each expert multiplies by its own number
    pad = pair == "pad"
    row_gains = gains.repeat_interleave(3 if pad else 2)[:, None]
    if pair == "index":
        rows, index = permute(tokens, IDS)
        out = unpermute(rows * row_gains, index, weights)
    else:
        dense = torch.zeros(3, 3).scatter(1, IDS, weights)
        rows, probs, index = map_permute(tokens, MAP, probs=dense, num_out_tokens=len(row_gains), drop_and_pad=pad)
        if early:
            out = map_unpermute(rows * row_gains * probs[:, None], index, [3, 2], drop_and_pad=pad)
        else:
            out = map_unpermute(rows * row_gains, index, [3, 2], probs=dense, routing_map=MAP, drop_and_pad=pad)
    expected = tokens * (weights * gains[IDS]).sum(1, keepdim=True)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(y, (tokens, weights), randn(3, 2)) for y in (out, expected)))


@pytest.mark.parametrize(("group_list", "kind"), [(ENDS, 0), (torch.tensor([2, 0, 4]), 1)])
def test_three_grouped_products_are_forward_and_backward(group_list, kind):
    x, w = X.clone().requires_grad_(), W.clone().requires_grad_()
    expected = torch.cat([x[:2] @ w[0], x[2:] @ w[2]])
    expected.backward(DY)
    groups = {"group_list": group_list, "group_list_type": kind, "split_item": 3}
    (out,) = grouped_matmul([x], [w], group_type=0, **groups)
    assert_close(out, expected)
    assert not out.requires_grad
    assert_close(grouped_matmul([DY], [w.mT], group_type=0, **groups), [x.grad])
    assert_close(grouped_matmul([x.T], [DY], group_type=2, **groups), [w.grad])


def test_grouped_matmul_can_return_one_tensor_per_group():
    out = grouped_matmul([X], list(W), group_list=ENDS, group_type=0, split_item=1)
    assert_close(out, [X[:2] @ W[0], X[:0] @ W[1], X[2:] @ W[2]])


def test_rows_outside_every_group_are_unwritten():
    (out,) = grouped_matmul([X], [W], group_list=torch.tensor([2, 2, 4]), group_type=0, split_item=2)
    assert out[:4].isfinite().all() and out[4:].isnan().all()


def test_a_weight_gradient_may_contract_more_rows_than_the_inner_limit():
    rows = torch.ones(70_000, 2)
    (out,) = grouped_matmul([rows.T], [rows], group_list=torch.tensor([70_000]), group_type=2, split_item=2)
    assert_close(out, torch.full((1, 2, 2), 70_000.0))


def test_autocast_changes_nothing():
    arguments = {"group_list": ENDS, "group_type": 0, "split_item": 2}
    with torch.autocast("cpu", torch.bfloat16):
        out = grouped_matmul([X], [W], **arguments)
    assert_close(out, grouped_matmul([X], [W], **arguments))


def test_swiglu_gates_with_the_first_half():
    x = X.clone().requires_grad_()
    out, expected = swiglu(x), F.silu(x[:, :2]) * x[:, 2:]
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, expected)))


def test_the_module_records_calls_with_their_strides():
    npu = make_module()
    npu.npu_grouped_matmul([X.T], [DY], group_list=ENDS, group_type=2, split_item=3)
    (call,) = npu.calls
    assert (call.name, call.kwargs["group_type"], call.outputs[0].shape) == ("npu_grouped_matmul", 2, W.shape)
    assert call.args[0][0].is_meta and call.args[0][0].stride() == (1, 4)


def test_an_old_release_lacks_only_the_routing_map_pair():
    missing = set(vars(make_module())) - set(vars(make_module(routing_map_ops=False)))
    assert missing == {map_permute.__name__, map_unpermute.__name__}


# A legal call of each kind. Each rule below changes it in one respect.
MAPPED = {"routing_map": MAP, "probs": DENSE}
RESTORED = {"permuted_tokens": ROWS, "restore_shape": [3, 2], **MAPPED}
GROUPED = {"group_list": ENDS, "split_item": 3}
LEGAL = {
    "permute": (permute, {"tokens": TOKENS, "indices": IDS}),
    "unpermute": (unpermute, {"permuted_tokens": ROWS, "sorted_indices": int32([4, 0, 2, 5, 1, 3]), "probs": WEIGHTS}),
    "map": (map_permute, {"tokens": TOKENS, "num_out_tokens": 6, **MAPPED}),
    "pad": (map_permute, {"tokens": TOKENS, "num_out_tokens": 6, "drop_and_pad": True, **MAPPED}),
    "unmap": (map_unpermute, {"sorted_indices": int32([0, 4, 2, 5, 1, 3]), **RESTORED}),
    "unpad": (map_unpermute, {"sorted_indices": int32([0, 2, 1, 2, 0, 1]), "drop_and_pad": True, **RESTORED}),
    "forward": (grouped_matmul, {"x": [X], "weight": [W], "group_type": 0, **GROUPED}),
    "wgrad": (grouped_matmul, {"x": [X.T], "weight": [DY], "group_type": 2, **GROUPED}),
    "ungrouped": (grouped_matmul, {"x": [X], "weight": [W[0]], "group_type": -1}),
    "swiglu": (lambda input, dim=-1: swiglu(input, dim), {"input": X}),
}
WIDE = {"permuted_tokens": huge(513, 2), "sorted_indices": torch.arange(513).int()}
NO_MAP = {"probs": None, "routing_map": None}
RULES = [
    ("permute", {"tokens": TOKENS.double()}, "tokens must be .* not torch.float64"),
    ("permute", {"tokens": TOKENS[None]}, "tokens must have rank 2"),
    ("permute", {"tokens": TOKENS[:0], "indices": IDS[:0]}, "zero rows"),
    ("permute", {"indices": IDS.short()}, "indices must be torch.int32 or torch.int64"),
    ("permute", {"indices": IDS[..., None]}, "indices must have rank 1 or 2"),
    ("permute", {"indices": IDS[:2]}, "2 rows for 3 tokens"),
    ("permute", {"indices": IDS - 1}, "spans -1 to"),
    ("permute", {"indices": IDS + INDEX_LIMIT - 2}, "to 16777215"),
    ("permute", {"indices": huge(3, 513, dtype=torch.int32)}, "K must be at most 512"),
    ("permute", {"tokens": huge(INDEX_LIMIT, 1), "indices": huge(INDEX_LIMIT, dtype=torch.int32)}, "K must be below"),
    ("permute", {"num_out_tokens": -6}, "leaves zero rows"),
    ("permute", {"num_out_tokens": torch.tensor(4)}, "must be an int"),
    ("permute", {"padded_mode": True}, "padded_mode"),
    ("unpermute", {"permuted_tokens": ROWS.double()}, "not torch.float64"),
    ("unpermute", {"permuted_tokens": ROWS[:0]}, "zero rows"),
    ("unpermute", {"permuted_tokens": ROWS[:4]}, "needs all T . K = 6 rows"),
    ("unpermute", {"sorted_indices": torch.arange(6)}, "must be torch.int32"),
    ("unpermute", {"sorted_indices": int32([0, 0, 2, 5, 1, 3])}, "no duplicates"),
    ("unpermute", {"sorted_indices": int32([-1, 0, 2, 5, 1, 3])}, "must lie in"),
    ("unpermute", {"probs": WEIGHTS.flatten()}, "probs must have rank 2"),
    ("unpermute", {"probs": DENSE}, "probs must be .T, K."),
    ("unpermute", {"permuted_tokens": ROWS.bfloat16()}, "share a dtype"),
    ("unpermute", {**WIDE, "probs": huge(1, 513)}, "K must be at most 512"),
    ("unpermute", {"padded_mode": True}, "padded_mode"),
    ("unpermute", {"restore_shape": [3, 2]}, "restore_shape"),
    ("map", {"tokens": TOKENS.double()}, "not torch.float64"),
    ("map", {"tokens": TOKENS[:0], "routing_map": MAP[:0]}, "zero rows"),
    ("map", {"routing_map": MAP.float()}, "torch.bool or torch.int8"),
    ("map", {"routing_map": MAP.to(torch.int8) * 2}, "routing_map must lie in"),
    ("map", {"routing_map": MAP[:2]}, "routing_map must have shape"),
    ("map", {"routing_map": huge(3, INDEX_LIMIT, dtype=torch.bool)}, "T and E must be below"),
    ("map", {"probs": WEIGHTS}, "dense probs"),
    ("map", {"tokens": TOKENS.bfloat16()}, "backward is not defined"),
    ("map", {"num_out_tokens": None}, "always pass num_out_tokens"),
    ("map", {"num_out_tokens": 10}, "from 0 to T . E"),
    ("map", {"num_out_tokens": 2}, "leaves zero rows"),
    ("map", {"routing_map": MAP.triu()}, "exactly K = 2 ones"),
    ("map", {"routing_map": huge(3, 512, dtype=torch.bool), "probs": None, "num_out_tokens": 1536}, "below 512"),
    (
        "map",
        {
            "tokens": huge(65_793, 1),
            "routing_map": huge(65_793, 255, dtype=torch.bool),
            "probs": None,
            "num_out_tokens": INDEX_LIMIT,
        },
        "T . K must be below",
    ),
    ("pad", {"num_out_tokens": 12}, "C <= T"),
    ("pad", {"num_out_tokens": 2}, "leaves zero rows"),
    ("pad", {"probs": DENSE + 1}, "zero wherever routing_map is false"),
    ("unmap", {"permuted_tokens": ROWS[:0]}, "zero rows"),
    ("unmap", {"permuted_tokens": ROWS[:3]}, "sorted_indices must have shape"),
    ("unmap", {"permuted_tokens": ROWS.bfloat16()}, "share a dtype"),
    ("unmap", {"sorted_indices": torch.arange(6)}, "must be torch.int32"),
    ("unmap", {"sorted_indices": int32([-2, 4, 2, 5, 1, 3])}, "must lie in"),
    ("unmap", {"sorted_indices": int32([4, 4, 2, 5, 1, 3])}, "no duplicates"),
    ("unmap", {"restore_shape": [3, 4]}, "restore_shape must be"),
    ("unmap", {"restore_shape": [4, 2], **NO_MAP}, "needs T . K rows"),
    ("unmap", {"restore_shape": [1, 2], **NO_MAP, **WIDE}, "K must be at most 512"),
    ("unmap", {"routing_map": None}, "probs needs routing_map"),
    ("unmap", {"routing_map": MAP.triu()}, "as many ones"),
    ("unmap", {"probs": WEIGHTS}, "dense probs"),
    ("unpad", {"sorted_indices": int32([0, 4, 2, 5, 1, 3])}, "must lie in .0, 3"),
    ("unpad", {"sorted_indices": int32([-1, 2, 1, 2, 0, 1])}, "spans -1 to"),
    ("unpad", {"permuted_tokens": huge(12, 2), "sorted_indices": int32([0] * 12)}, "C <= T"),
    ("unpad", {"permuted_tokens": huge(4, 2), "sorted_indices": int32([0] * 4)}, "E . C rows"),
    ("unpad", {"probs": DENSE + 1}, "zero wherever routing_map is false"),
    ("forward", {"x": X}, "x must be a list"),
    ("forward", {"weight": W}, "weight must be a list"),
    ("forward", {"x": [X, X]}, "a single x"),
    ("forward", {"x": [X.double()], "weight": [W.double()]}, "not torch.float64"),
    ("forward", {"x": [X.bfloat16()]}, "share one dtype"),
    ("forward", {"x": [X[:0]]}, "zero rows"),
    ("forward", {"x": [X.T.contiguous().T]}, "x contiguous, not transposed"),
    ("forward", {"x": [huge(6, 4)]}, "x must be contiguous or"),
    ("forward", {"weight": [W[..., ::2]]}, "weight must be contiguous or"),
    ("forward", {"weight": [W.mT]}, "cannot contract"),
    ("forward", {"weight": [W[0]] * 129}, "at most 128 tensors"),
    ("forward", {"x": [torch.empty(1, 65_536)]}, "x's innermost dimension"),
    ("forward", {"weight": [torch.empty(1, 2, 65_536).mT]}, "weight's innermost dimension"),
    ("forward", {"group_list": None}, "group_list must be a tensor"),
    ("forward", {"group_list": [2, 2, 6]}, "another overload"),
    ("forward", {"group_list": ENDS.int()}, "must be torch.int64"),
    ("forward", {"group_list": ENDS[None]}, "group_list must have rank 1"),
    ("forward", {"group_list": ENDS.to("meta")}, "one device"),
    ("forward", {"group_list": huge(1025, dtype=torch.int64)}, "at most 1024 groups"),
    ("forward", {"group_list": torch.tensor([0, 2, 2, 6])}, "4 groups for 3 weights"),
    ("forward", {"group_list": torch.tensor([2, 0, 4])}, "negative size"),
    ("forward", {"group_list": torch.tensor([2, 2, 7])}, "only 6"),
    ("forward", {"group_list": torch.tensor([6]), "weight": [W[:1]], "group_list_type": 1}, "forbids a single group"),
    ("forward", {"group_list_type": 2}, "int8 only"),
    ("forward", {"group_type": None}, "group_type is mandatory"),
    ("forward", {"group_type": 1}, "-1, 0 or 2"),
    ("forward", {"split_item": 0}, "split_item 2 or 3"),
    ("forward", {"split_item": 4}, "split_item must be"),
    ("forward", {"bias": [huge(3, 5)]}, "does not model"),
    ("wgrad", {"x": [X.T.contiguous()]}, "transposed view: never"),
    ("wgrad", {"weight": [DY.T.contiguous().T]}, "weight contiguous, not transposed"),
    ("wgrad", {"weight": [DY[:5]]}, "cannot contract"),
    ("wgrad", {"weight": [W]}, "weight must have rank 2"),
    ("wgrad", {"bias": [huge(3, 5)]}, "takes no bias"),
    ("wgrad", {"split_item": 0}, "split_item 2 or 3"),
    ("ungrouped", {"group_list": ENDS}, "takes no group_list"),
    ("ungrouped", {"x": [X, X]}, "one weight for each x"),
    ("swiglu", {"input": X.double()}, "not torch.float64"),
    ("swiglu", {"input": torch.ones(())}, "not 0"),
    ("swiglu", {"input": torch.ones([2] * 9)}, "not 9"),
    ("swiglu", {"input": DY}, "even along dim"),
    ("swiglu", {"input": X.T}, "contiguous"),
    ("swiglu", {"input": X[:0]}, "zero rows"),
    ("swiglu", {"dim": 2}, "out of range"),
]


@pytest.mark.parametrize(("kind", "change", "message"), RULES, ids=[f"{kind}: {message}" for kind, _, message in RULES])
def test_a_broken_rule_is_refused(kind, change, message):
    operator, legal = LEGAL[kind]
    operator(**legal)
    with pytest.raises(ContractError, match=message):
        operator(**legal | change)
