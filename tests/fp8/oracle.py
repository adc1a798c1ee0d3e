"""FP8 by its definition: PyTorch's own conversion, and every product written out in fp64."""

from collections import defaultdict

import torch
import torch.nn.functional as F


def scales(rows):
    """[..., 1]. On the CPU, since a GPU's powers of two need not be exact."""
    largest = rows.double().abs().amax(-1, keepdim=True).cpu()
    return (2.0 ** (largest / 448).log2().ceil().clamp(min=-100)).to(rows.device)


def cast(rows):
    scale = scales(rows)
    return (rows / scale).float().to(torch.float8_e4m3fn).double() * scale


def product(rows, weight):
    return cast(rows) @ cast(weight).T


def outer_products(tokens, rows):
    """[R, M] and [R, N] -> [M, N]. Each token is cast again, so that its scale times its row's is the largest such."""
    scale = (scales(tokens) * scales(rows)).max() / scales(rows)
    return ((cast(tokens) / scale).float().to(torch.float8_e4m3fn).double() * scale).T @ cast(rows)


def awkward_rows(width):
    """bf16 [R, width]: zeros, outliers, every binade, and largest values on both sides of a change of scale."""
    rows = torch.randn(12, width)
    rows[0] = 0
    rows[1, -1], rows[2, 0] = 1e6, -3e38 / 2
    rows[3] *= 1e-25
    rows[4] *= 1e-36
    rows[5] *= 2.0 ** torch.randint(-20, 1, (width,))
    rows[6:9, 1] = torch.tensor([448, 450, -446])
    rows[9] = torch.arange(width) / 2  # many ties
    return rows.bfloat16()


def solve_experts(problem):
    """Forward and backward of SwiGLU experts in bf16, one slot at a time, with no autograd."""
    hidden, weights, gate_up, down = (
        problem.tensors[name].double() for name in ("hidden", "weights", "gate_up", "down")
    )
    results = {name: torch.zeros_like(tensor, dtype=torch.float64) for name, tensor in problem.tensors.items()}
    results["output"], slots = torch.zeros_like(hidden), defaultdict(list)

    def bf16(values):
        return values.bfloat16().double()

    for token, slot in (problem.ids < len(down)).nonzero().tolist():
        expert, weight, grad = problem.ids[token, slot], weights[token, slot], problem.upstream[token].double()
        gate, up = bf16(product(hidden[token], gate_up[expert])).chunk(2)
        inner, sigmoid = F.silu(gate) * up, gate.sigmoid()
        results["output"][token] += weight * bf16(product(bf16(inner), down[expert]))

        by_inner = bf16(product(grad, down[expert].T))
        slopes = torch.cat([up * sigmoid * (1 + gate * (1 - sigmoid)), F.silu(gate)])
        by_pre_activation = bf16(weight * by_inner.repeat(2) * slopes)
        results["weights"][token, slot] = by_inner @ inner
        results["hidden"][token] += bf16(product(by_pre_activation, gate_up[expert].T))
        slots[int(expert)].append((grad, bf16(weight * inner), hidden[token], by_pre_activation))
    for expert, each in slots.items():
        grads, weighted, tokens, by_pre_activations = map(torch.stack, zip(*each, strict=True))
        results["down"][expert] = outer_products(grads, weighted)
        results["gate_up"][expert] = outer_products(tokens, by_pre_activations).T
    return results
