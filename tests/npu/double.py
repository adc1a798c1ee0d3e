"""A strict CPU double of the torch_npu operators that train an MoE layer.

It is written from the operators' documentation and shares no code with `moe`. Where an NPU would fail, or return
something undefined without failing, the double raises ContractError. Two traps are reproduced instead, because calls
that meet them are legal: rows that no group covers come back as NaN, and padding slots hold real tokens.

T tokens, E experts, K choices per token, H hidden size, C capacity, M rows.
"""

import functools
from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

VERSION = "2.13.0"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDEX_LIMIT = 16_777_215  # the kernels sort indices as fp32
MAX_CHOICES = 512
MAX_GROUPS = 1024
MAX_LIST_LENGTH = 128
INNER_LIMIT = 65_536


class ContractError(RuntimeError):
    """The call breaks a rule of the real operator."""


def _require(condition, message):
    if not condition:
        raise ContractError(message)


def _require_tensor(name, tensor, dtypes, *ranks):
    _require(isinstance(tensor, torch.Tensor), f"{name} must be a tensor, not {type(tensor).__name__}")
    _require(tensor.dtype in dtypes, f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    _require(tensor.dim() in ranks, f"{name} must have rank {' or '.join(map(str, ranks))}, not {tensor.dim()}")
    _require(tensor.numel() > 0, f"{name} is empty, {list(tensor.shape)}: bypass the operator for zero rows")


def _require_shape(name, tensor, *shape):
    _require(tensor.shape == shape, f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def _require_range(name, tensor, start, stop):
    low, high = int(tensor.min()), int(tensor.max())
    _require(start <= low and high < stop, f"{name} must lie in [{start}, {stop}), but spans {low} to {high}")


def _require_distinct(name, tensor):
    _require(len(tensor.unique()) == len(tensor), f"{name} must have no duplicates")


def _require_probs(probs, rows):
    _require_tensor("probs", probs, FLOATS, 2)
    _require(
        probs.dtype == rows.dtype,
        f"probs ({probs.dtype}) and rows ({rows.dtype}) must share a dtype: "
        "forward accepts some mixtures, but backward is not defined for them",
    )


def _require_routing_map(routing_map, tokens):
    _require_tensor("routing_map", routing_map, (torch.bool, torch.int8), 2)
    _require(max(routing_map.shape) < INDEX_LIMIT, f"T and E must be below {INDEX_LIMIT}")
    _require_shape("routing_map", routing_map, tokens, routing_map.shape[1])
    _require_range("routing_map", routing_map, 0, 2)


def _require_dense_probs(probs, rows, routing_map, drop_and_pad):
    _require_probs(probs, rows)
    _require_shape("dense probs", probs, *routing_map.shape)
    if drop_and_pad:
        _require(
            not probs[routing_map == 0].any(),
            "probs must be zero wherever routing_map is false, or padding slots leak into the output",
        )


def _operator(function):
    """What the six share: plain tensors on one device, no autocast, and the operator's name in every error."""

    @functools.wraps(function)
    def checked(*args, **kwargs):
        try:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            _require(not any(hasattr(t, "device_mesh") for t in tensors), "takes local tensors, not DTensors")
            _require(len({t.device for t in tensors}) <= 1, "all tensors must be on one device")
            with torch.autocast("cpu", enabled=False):
                return function(*args, **kwargs)
        except ContractError as error:
            raise ContractError(f"{function.__name__}: {error}") from None

    return checked


def _take(rows, index):
    """rows[index], through fp32 so that backward sums a token's copies in fp32, as the kernels do."""
    return rows.float().index_select(0, index).to(rows.dtype)


def _sort_by_expert(tokens, expert_ids):
    """The rows by expert and then token, the slot t * K + j in each row, and the row of each slot."""
    slots = expert_ids.flatten().argsort(stable=True)
    choices = len(slots) // len(tokens)
    return _take(tokens, slots // choices), slots, slots.argsort().int()


@_operator
def npu_moe_token_permute(tokens, indices, num_out_tokens=None, padded_mode=False):
    _require_tensor("tokens", tokens, FLOATS, 2)
    _require_tensor("indices", indices, (torch.int32, torch.int64), 1, 2)
    _require(not padded_mode, "padded_mode must be False")
    _require(len(indices) == len(tokens), f"indices has {len(indices)} rows for {len(tokens)} tokens")
    _require(indices.numel() < INDEX_LIMIT, f"T * K must be below {INDEX_LIMIT}")
    _require(indices[0].numel() <= MAX_CHOICES, f"K must be at most {MAX_CHOICES}")
    _require_range("indices", indices, 0, INDEX_LIMIT)
    _require(num_out_tokens is None or isinstance(num_out_tokens, int), "num_out_tokens must be an int")
    _require((num_out_tokens or 0) > -indices.numel(), f"num_out_tokens={num_out_tokens} leaves zero rows")
    rows, _, index = _sort_by_expert(tokens, indices)
    return rows[: num_out_tokens or None].clone(), index


@_operator
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None, padded_mode=False, restore_shape=None):
    _require_tensor("permuted_tokens", permuted_tokens, FLOATS, 2)
    _require_tensor("sorted_indices", sorted_indices, (torch.int32,), 1)
    _require(not padded_mode, "padded_mode must be False")
    _require(restore_shape is None, "restore_shape must be None")
    count = len(permuted_tokens)
    _require(len(sorted_indices) == count, f"needs all T * K = {len(sorted_indices)} rows, not {count}")
    _require_range("sorted_indices", sorted_indices, 0, count)
    _require_distinct("sorted_indices", sorted_indices)
    rows = _take(permuted_tokens, sorted_indices)
    if probs is None:
        return rows  # K counts as 1, so nothing is summed
    _require_probs(probs, permuted_tokens)
    _require(probs.numel() == count, f"probs must be [T, K] with T * K = {count}, not {list(probs.shape)}")
    _require(probs.shape[1] <= MAX_CHOICES, f"K must be at most {MAX_CHOICES}")
    return (rows.float().unflatten(0, probs.shape) * probs.float()[..., None]).sum(1).to(rows.dtype)


@_operator
def npu_moe_token_permute_with_routing_map(tokens, routing_map, *, probs=None, num_out_tokens=None, drop_and_pad=False):
    _require_tensor("tokens", tokens, FLOATS, 2)
    _require_routing_map(routing_map, len(tokens))
    if probs is not None:
        _require_dense_probs(probs, tokens, routing_map, drop_and_pad)
    num_tokens, num_experts = routing_map.shape
    _require(isinstance(num_out_tokens, int), "always pass num_out_tokens, as an int: its default means K = 1")
    _require(
        0 <= num_out_tokens <= num_tokens * num_experts,
        f"num_out_tokens={num_out_tokens} must be from 0 to T * E = {num_tokens * num_experts}, so that C <= T",
    )
    routed = routing_map.bool()

    if drop_and_pad:
        capacity = num_out_tokens // num_experts
        _require(capacity > 0, f"num_out_tokens={num_out_tokens} leaves zero rows")
        # Each expert's routed tokens by position, and then its unrouted ones as padding.
        sources = (~routed).T.int().argsort(dim=1, stable=True)[:, :capacity]  # [E, C]
        row_probs = None if probs is None else probs.T.gather(1, sources).flatten()
        return _take(tokens, sources.flatten()), row_probs, sources.flatten().int()

    choices = num_out_tokens // num_tokens
    _require(choices > 0, f"num_out_tokens={num_out_tokens} leaves zero rows")
    _require(choices < MAX_CHOICES, f"K must be below {MAX_CHOICES}")
    _require(num_tokens * choices < INDEX_LIMIT, f"T * K must be below {INDEX_LIMIT}")
    _require(
        (routed.sum(1) == choices).all(),
        f"every row of routing_map needs exactly K = {choices} ones: dropping needs drop_and_pad",
    )
    rows, slots, index = _sort_by_expert(tokens, routed.nonzero()[:, 1])
    return rows, None if probs is None else probs[routed][slots], index


@_operator
def npu_moe_token_unpermute_with_routing_map(
    permuted_tokens, sorted_indices, restore_shape, *, probs=None, routing_map=None, drop_and_pad=False
):
    _require_tensor("permuted_tokens", permuted_tokens, FLOATS, 2)
    _require_tensor("sorted_indices", sorted_indices, (torch.int32,), 1)
    count, hidden = permuted_tokens.shape
    _require_shape("sorted_indices", sorted_indices, count)
    _require(
        len(restore_shape) == 2 and 0 < restore_shape[0] < INDEX_LIMIT and restore_shape[1] == hidden,
        f"restore_shape must be [T, {hidden}] with 0 < T < {INDEX_LIMIT}, not {list(restore_shape)}",
    )
    num_tokens = restore_shape[0]
    if routing_map is not None:
        _require_routing_map(routing_map, num_tokens)
    if probs is not None:
        _require(routing_map is not None, "probs needs routing_map")
        _require_dense_probs(probs, permuted_tokens, routing_map, drop_and_pad)
    index = sorted_indices.long()

    if drop_and_pad:
        _require_range("sorted_indices", index, 0, num_tokens)
        if routing_map is not None:
            capacity, extra = divmod(count, routing_map.shape[1])
            _require(extra == 0 and capacity <= num_tokens, f"needs E * C rows with C <= T, not {count}")
        rows, owners = permuted_tokens.float(), index
        scales = None if probs is None else probs.T.gather(1, index.reshape(-1, capacity)).flatten()
    else:
        choices, extra = divmod(count, num_tokens)
        _require(extra == 0, f"needs T * K rows, not {count} for {num_tokens} tokens")
        _require(choices <= MAX_CHOICES, f"K must be at most {MAX_CHOICES}")
        _require_range("sorted_indices", index, -1, count)
        used = index >= 0
        _require_distinct("sorted_indices", index[used])
        if routing_map is not None:
            _require(
                (routing_map.sum(1) == used.reshape(-1, choices).sum(1)).all(),
                "every row of routing_map needs as many ones as its token has used slots",
            )
        rows, owners = permuted_tokens.float()[index[used]], used.nonzero()[:, 0] // choices
        scales = None if probs is None else probs[routing_map.bool()]

    if scales is not None:
        rows = rows * scales.float()[:, None]
    return rows.new_zeros(num_tokens, hidden).index_add(0, owners, rows).to(permuted_tokens.dtype)


def _require_operands(name, tensors, *ranks):
    _require(isinstance(tensors, list | tuple) and tensors, f"{name} must be a list of tensors")
    _require(len(tensors) <= MAX_LIST_LENGTH, f"{name} may list at most {MAX_LIST_LENGTH} tensors")
    for tensor in tensors:
        _require_tensor(name, tensor, FLOATS, *ranks)
        _require(
            tensor.is_contiguous() or tensor.mT.is_contiguous(),
            f"{name} must be contiguous or a transposed view of a contiguous tensor, not strided {tensor.stride()}",
        )
        # The limit is on memory order, so that a weight gradient may contract any number of rows.
        inner = tensor.shape[-1] if tensor.is_contiguous() else tensor.shape[-2]
        _require(inner < INNER_LIMIT, f"{name}'s innermost dimension, {inner}, must be below {INNER_LIMIT}")


def _group_spans(group_list, group_list_type, rows):
    """Each group's slice of the rows."""
    _require(not isinstance(group_list, list | tuple), "a Python group_list selects another overload: pass a tensor")
    _require_tensor("group_list", group_list, (torch.int64,), 1)
    _require(len(group_list) <= MAX_GROUPS, f"group_list may have at most {MAX_GROUPS} groups")
    _require(group_list_type in (0, 1), "group_list_type must be 0 (ends) or 1 (counts); 2 is for int8 only")
    _require(group_list_type == 0 or len(group_list) > 1, "group_list_type=1 forbids a single group: use 0")
    ends = (group_list.cumsum(0) if group_list_type == 1 else group_list).tolist()
    spans = [slice(start, end) for start, end in pairwise([0, *ends])]
    _require(all(span.start <= span.stop for span in spans), f"a group has a negative size: the ends are {ends}")
    _require(ends[-1] <= rows, f"the groups cover {ends[-1]} rows, but there are only {rows}")
    return spans


def _product(left, right):
    _require(left.shape[1] == right.shape[0], f"cannot contract {list(left.shape)} with {list(right.shape)}")
    return (left.detach().float() @ right.detach().float()).to(left.dtype)


@_operator
def npu_grouped_matmul(
    x,
    weight,
    *,
    bias=None,
    scale=None,
    offset=None,
    antiquant_scale=None,
    antiquant_offset=None,
    per_token_scale=None,
    group_list=None,
    activation_input=None,
    activation_quant_scale=None,
    activation_quant_offset=None,
    split_item=0,
    group_type=None,
    group_list_type=0,
    act_type=0,
    tuning_config=None,
    output_dtype=None,
    x_dtype=None,
    weight_dtype=None,
    scale_dtype=None,
    per_token_scale_dtype=None,
):
    """The results are cut from the graph: the real operator has no backward, and leaves gradients None."""
    unmodelled = (
        *(bias, scale, offset, antiquant_scale, antiquant_offset, per_token_scale),
        *(activation_input, activation_quant_scale, activation_quant_offset),
        *(tuning_config, output_dtype, x_dtype, weight_dtype, scale_dtype, per_token_scale_dtype),
    )
    _require(group_type in (-1, 0, 2), f"group_type is mandatory and must be -1, 0 or 2, not {group_type}")
    _require(group_type != 2 or bias is None, "group_type=2 takes no bias")
    _require(
        act_type == 0 and all(option is None for option in unmodelled),
        "the double does not model biases, quantization, activations or tuning, so it cannot vouch for them",
    )
    _require(split_item in (0, 1, 2, 3), f"split_item must be 0, 1, 2 or 3, not {split_item}")
    _require_operands("x", x, 2)
    _require_operands("weight", weight, *((2, 3) if group_type == 0 and len(weight) == 1 else (2,)))
    _require(len({tensor.dtype for tensor in (*x, *weight)}) == 1, "x and weight must share one dtype")
    single_output = split_item in (2, 3)

    if group_type == -1:
        _require(group_list is None and not single_output, "group_type=-1 takes no group_list, and split_item 0 or 1")
        _require(len(x) == len(weight), "group_type=-1 needs one weight for each x")
        return [_product(left, right) for left, right in zip(x, weight, strict=True)]

    _require(len(x) == 1, "the double models grouping for a single x only")
    (left,) = x
    if group_type == 2:
        _require(len(weight) == 1 and single_output, "group_type=2 needs a single weight, and split_item 2 or 3")
        (right,) = weight
        _require(left.T.is_contiguous(), "group_type=2 needs x as a transposed view: never call .contiguous() on it")
        _require(right.is_contiguous(), "group_type=2 needs weight contiguous, not transposed")
        _require(left.shape[1] == len(right), f"cannot contract {list(left.shape)} with {list(right.shape)}")
        spans = _group_spans(group_list, group_list_type, len(right))
        return [torch.stack([_product(left[:, span], right[span]) for span in spans])]  # zeros for an empty group

    _require(left.is_contiguous(), "group_type=0 needs x contiguous, not transposed")
    stacked = weight[0].dim() == 3
    _require(single_output or not stacked, "a 3-D weight needs split_item 2 or 3")
    matrices = weight[0] if stacked else weight
    spans = _group_spans(group_list, group_list_type, len(left))
    _require(len(spans) == len(matrices), f"group_list has {len(spans)} groups for {len(matrices)} weights")
    products = [_product(left[span], matrix) for span, matrix in zip(spans, matrices, strict=True)]
    if not single_output:
        return products
    unwritten = left.new_full((len(left) - spans[-1].stop, products[0].shape[1]), torch.nan)
    return [torch.cat([*products, unwritten])]


@_operator
def npu_swiglu(input, /, dim=-1):
    """`input` is positional only, because the schema calls it `self` and the loaded operator `input`."""
    _require_tensor("input", input, FLOATS, *range(1, 9))
    _require(input.is_contiguous(), "input must be contiguous")
    _require(-input.dim() <= dim < input.dim(), f"dim={dim} is out of range")
    _require(input.shape[dim] % 2 == 0, f"input must be even along dim, not {input.shape[dim]}")
    first, second = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(first) * second).to(input.dtype)


ROUTING_MAP_OPERATORS = (npu_moe_token_permute_with_routing_map, npu_moe_token_unpermute_with_routing_map)
OPERATORS = (npu_moe_token_permute, npu_moe_token_unpermute, *ROUTING_MAP_OPERATORS, npu_grouped_matmul, npu_swiglu)


@dataclass(frozen=True)
class Call:
    """An accepted call. Its tensors are on the meta device, with their strides."""

    name: str
    args: tuple
    kwargs: dict
    outputs: object = None


def _to_meta(tree):
    return tree_map_only(
        torch.Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), tree
    )


def _recording(operator, calls):
    @functools.wraps(operator)
    def recorded(*args, **kwargs):
        outputs = operator(*args, **kwargs)
        calls.append(Call(operator.__name__, *_to_meta((args, kwargs, outputs))))
        return outputs

    return recorded


def make_module(routing_map_ops: bool = True) -> ModuleType:
    """A stand-in for `torch_npu` that lists its calls in `calls`. Releases before 7.2 lack the routing-map pair."""
    module = ModuleType("torch_npu")
    calls: list[Call] = []
    vars(module).update(__version__=VERSION, calls=calls)
    for operator in OPERATORS:
        if routing_map_ops or operator not in ROUTING_MAP_OPERATORS:
            setattr(module, operator.__name__, _recording(operator, calls))
    return module
