import inspect
import sys

import pytest
import torch

from tests.npu.double import OPERATORS, Call, make_module
from tests.npu.wheel import layout, replay, schema


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.__name__)
def test_signature_equals_the_schema(operator):
    # Only a positional-only argument may go by another name; the schemas call theirs `self`.
    ours = [
        ("self" if p.kind is p.POSITIONAL_ONLY else p.name, p.kind is p.KEYWORD_ONLY, p.default)
        for p in inspect.signature(operator).parameters.values()
    ]
    theirs = [
        (a.name, a.kwarg_only, a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in schema(operator.__name__).arguments
    ]
    assert ours == theirs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_outputs_equal_the_meta_kernels(dtype):
    npu = make_module()
    tokens = torch.ones(5, 6, dtype=dtype)
    ids = torch.tensor([[2, 0], [1, 2], [0, 1], [3, 0], [0, 2]])
    routing_map = torch.zeros(5, 4, dtype=torch.bool).scatter(1, ids, True)

    for kept in (3, 99, -3, 0):
        npu.npu_moe_token_permute(tokens, ids, num_out_tokens=kept)
    npu.npu_moe_token_permute(tokens, ids[:, 0].int())
    rows, index = npu.npu_moe_token_permute(tokens, ids)
    npu.npu_moe_token_unpermute(rows, index)
    npu.npu_moe_token_unpermute(rows, index, torch.ones(5, 2, dtype=dtype))

    for count, pad in ((10, False), (11, False), (12, True), (7, True)):
        for probs in (None, routing_map.to(dtype)):
            permuted, _, where = npu.npu_moe_token_permute_with_routing_map(
                tokens, routing_map, probs=probs, num_out_tokens=count, drop_and_pad=pad
            )
            npu.npu_moe_token_unpermute_with_routing_map(
                permuted, where, tokens.shape, probs=probs, routing_map=routing_map, drop_and_pad=pad
            )

    weight, ends = torch.ones(4, 6, 8, dtype=dtype), torch.tensor([4, 4, 9, 10])
    for split_item in (2, 3):
        (wide,) = npu.npu_grouped_matmul([rows], [weight], group_list=ends, group_type=0, split_item=split_item)
        npu.npu_grouped_matmul([wide], [weight.mT], group_list=ends, group_type=0, split_item=split_item)
        npu.npu_grouped_matmul([rows.T], [wide], group_list=ends, group_type=2, split_item=split_item)
    npu.npu_grouped_matmul([rows, tokens], [weight[0], weight[1]], group_type=-1)
    npu.npu_swiglu(wide)
    npu.npu_swiglu(wide, dim=0)

    assert {call.name for call in npu.calls} == {operator.__name__ for operator in OPERATORS}
    for call in npu.calls:
        assert layout(replay(call)) == layout(call.outputs), call
    assert "torch_npu" not in sys.modules


ROWS = torch.empty(4, 8, device="meta")
WEIGHT = torch.empty(2, 8, 8, device="meta")
INDEX = torch.empty(4, dtype=torch.int32, device="meta")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("npu_moe_token_permute", (ROWS, INDEX), {"drop_and_pad": True}), "Unknown keyword argument"),
        (Call("npu_moe_token_permute", (WEIGHT, INDEX), {}), "should be 2 dimensional"),
        (Call("npu_moe_token_permute_with_routing_map", (ROWS, ROWS, ROWS), {}), "takes 2 positional"),
        (Call("npu_moe_token_unpermute_with_routing_map", (ROWS, INDEX), {}), "missing value .* 'restore_shape'"),
        (Call("npu_grouped_matmul", ([ROWS], [WEIGHT]), {"group_list": [2, 4]}), "for argument 'group_list'"),
        (Call("npu_grouped_matmul", ([ROWS], [WEIGHT]), {"group_list": INDEX}), "group_type only supports"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(RuntimeError, match=message):
        replay(call)
