"""Our Triton sort and sums in plain PyTorch, so that SonicMoE's stand-in runs on a CPU. tests/kernels has the real."""

import torch
import torch.nn.functional as F


def build_schedule(expert_ids, num_experts, schedule):
    ids = expert_ids.flatten().clamp(max=num_experts)
    slots, counts = ids.argsort(stable=True), ids.bincount(minlength=num_experts)[:num_experts]
    schedule.slots[:] = slots[: len(schedule.slots)]
    schedule.tokens[:] = schedule.slots // expert_ids.shape[1]
    schedule.rows[:] = slots.argsort().masked_fill(ids == num_experts, -1).view_as(expert_ids)
    runs = torch.stack([torch.arange(num_experts), counts.cumsum(0) - counts, counts], 1)
    schedule.runs[:, :3] = runs[counts.argsort(descending=True, stable=True)]  # SonicMoE has no use for our tiles
    schedule.totals[1] = counts.sum()


def _by_slot(rows, schedule):
    """[R, N] -> [T, K, N], with zeros at sentinels."""
    return F.pad(rows.float(), (0, 0, 0, 1))[schedule.rows]


def _biases(bias, expert_ids):
    return 0 if bias is None else F.pad(bias.float(), (0, 0, 0, 1))[expert_ids.clamp(max=len(bias))]


def fill_combined(result, rows, schedule, weights=None, bias=None, expert_ids=None):
    scale = 1 if weights is None else weights.masked_fill(schedule.rows < 0, 0)[..., None]
    result[:] = ((_by_slot(rows, schedule) + _biases(bias, expert_ids)) * scale).sum(1)


def fill_routing_gradient(result, terms, grad, bias, expert_ids, schedule):
    result[:] = _by_slot(terms, schedule).sum(2) + (grad[:, None].float() * _biases(bias, expert_ids)).sum(2)


def fill_bias_gradient(result, source, schedule, weights=None):
    if weights is not None:
        source = source[schedule.tokens] * weights.flatten()[schedule.slots, None]
    for expert, first, count in schedule.runs[:, :3].tolist():
        result[expert] = source[first : first + count].float().sum(0)


def clear_unused_rows(rows, schedule):
    rows[schedule.totals[1] :] = 0
