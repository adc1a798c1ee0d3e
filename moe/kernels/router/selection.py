"""One token's plain or group-limited top-k. The lower index wins a tie.

It compares integers that sort as the floats do. Those have a total order even among NaNs, so the ids are always K
different experts, and a warp finds the largest integer in one instruction.
"""

import functools

import triton
import triton.language as tl

from moe.kernels.router.rule import Rule

_WARP = 32
_GONE = tl.constexpr(-(2**31))  # below every float's key: an expert that is already chosen, or does not exist
_EXCLUDED = tl.constexpr(-0x7F800000)  # the key of -inf
_NOWHERE = tl.constexpr(2**31 - 1)


@functools.cache
def token_layout(num_experts: int, groups: int = 1) -> tuple[int, int, int]:
    """GROUPS, PLACES in each, and warps. The floors let all small routers share a few compiled kernels."""
    if groups == 1:
        rows, places = 1, max(triton.next_power_of_2(num_experts), _WARP)
    else:
        rows, places = max(triton.next_power_of_2(groups), 4), max(triton.next_power_of_2(num_experts // groups), 8)
    return rows, places, min(max(rows * places // (16 * _WARP), 1), 16)


def ranked_groups(rule: Rule) -> int:
    """1 if all the groups are kept, since they then limit nothing."""
    return rule.groups if rule.keep_groups < rule.groups else 1


def slot_places(k: int) -> int:
    return max(1 << (k - 1).bit_length(), _WARP)


@triton.jit
def expert_places(num_experts: int, group_size: int, GROUPS: tl.constexpr, PLACES: tl.constexpr) -> tuple:
    """[GROUPS * PLACES]: the expert at each place, and whether there is one. Every group is padded to PLACES."""
    places = tl.arange(0, GROUPS * PLACES)
    if GROUPS == 1:
        experts = places
        exists = places < num_experts
    else:
        experts = places // PLACES * group_size + places % PLACES
        exists = (places % PLACES < group_size) & (experts < num_experts)
    return experts, exists


@triton.jit
def _to_keys(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _from_keys(keys: tl.tensor) -> tl.tensor:
    size = tl.abs(keys).to(tl.float32, bitcast=True)
    return tl.where(keys < 0, -size, size)


@triton.jit
def _take_best(keys: tl.tensor, indices: tl.tensor) -> tuple:
    """The index of the largest key, and the keys without it."""
    best = tl.min(tl.where(keys == tl.max(keys, 0), indices, _NOWHERE), 0)
    return best, tl.where(indices == best, _GONE, keys)


@triton.jit
def _limit_groups(
    keys: tl.tensor, groups: int, keep_groups: int, group_score_top: int, GROUPS: tl.constexpr, PLACES: tl.constexpr
) -> tl.tensor:
    grouped = tl.reshape(keys, (GROUPS, PLACES))
    rows, places = tl.arange(0, GROUPS), tl.arange(0, PLACES)[None, :]
    left = grouped
    sums = tl.zeros((GROUPS,), tl.float32)
    for _member in range(group_score_top):
        top = tl.max(left, 1)
        first = tl.min(tl.where(left == top[:, None], places, _NOWHERE), 1)
        left = tl.where(places == first[:, None], _GONE, left)
        sums += _from_keys(tl.where(rows < groups, top, 0))
    group_keys = tl.where(rows < groups, _to_keys(sums), _GONE)
    for _group in range(keep_groups):
        _best, group_keys = _take_best(group_keys, rows)
    kept = group_keys == _GONE
    return tl.reshape(tl.where(kept[:, None], grouped, _EXCLUDED), (GROUPS * PLACES,))


@triton.jit
def select(
    ranks: tl.tensor,
    experts: tl.tensor,
    exists: tl.tensor,
    k: int,
    groups: int,
    keep_groups: int,
    group_score_top: int,
    GROUPS: tl.constexpr,
    PLACES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tuple:
    """The ids [SLOTS], best first and 0 after the first k, and whether each of `experts` is among them."""
    keys = tl.where(exists, _to_keys(ranks), _GONE)
    if GROUPS > 1:
        keys = tl.where(exists, _limit_groups(keys, groups, keep_groups, group_score_top, GROUPS, PLACES), _GONE)
    ids = tl.zeros((SLOTS,), tl.int32)
    for slot in range(k):
        best, keys = _take_best(keys, experts)
        ids = tl.where(tl.arange(0, SLOTS) == slot, best, ids)
    return ids, exists & (keys == _GONE)


@triton.jit
def next_best(ranks: tl.tensor, experts: tl.tensor, exists: tl.tensor, k: int) -> tl.tensor:
    """The largest rank that a plain top-k leaves."""
    keys = tl.where(exists, _to_keys(ranks), _GONE)
    for _slot in range(k):
        _best, keys = _take_best(keys, experts)
    return _from_keys(tl.max(keys, 0))
