"""The fused QK norm and rotation, in Triton's interpreter and on a GPU."""

from unittest import mock

import pytest
import torch

from moe.kernels.rotary import operators
from tests.support import assert_close


def make_inputs(device, count, size, pairs, whole, length=3):
    angles = 7 * torch.rand(length, 1, pairs, device=device)
    heads = 3 * torch.randn(2, length, count, size, device=device)
    weight = torch.randn(count * size if whole else size, device=device)
    return heads.requires_grad_(), weight.requires_grad_(), torch.stack([angles.cos(), angles.sin()]), 0.1


def oracle(heads, weight, rotary, eps):
    """A rotation is a product of complex numbers."""
    spans = heads.double().reshape(-1, len(weight))
    normed = (spans / (spans.square().mean(1, keepdim=True) + eps).sqrt() * weight).view_as(heads)
    pairs = rotary.shape[-1]
    turned = torch.complex(normed[..., :pairs], normed[..., pairs : 2 * pairs]) * torch.complex(*rotary.double())
    return torch.cat([turned.real, turned.imag, normed[..., 2 * pairs :]], -1)


def _check(device, *shape):
    inputs = make_inputs(device, *shape, length=3 if device.type == "cpu" else 1500)
    upstream = torch.randn_like(inputs[0])
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 5e-3)):
        results = []
        for function in (operators.norm_and_rotate, oracle):
            leaves = [each.detach().to(dtype).requires_grad_() for each in inputs[:2]]
            output = function(*leaves, *inputs[2:])
            with mock.patch("moe.kernels.rotary.passes._WARPS_IN_BACKWARD", 4 if device.type == "cpu" else 4096):
                grads = torch.autograd.grad(output, leaves, upstream.to(output.dtype))
            results.append(dict(zip(("output", "heads", "weight"), (output, *grads), strict=True)))
        assert_close(*results, tolerance)


@pytest.mark.parametrize(
    ("count", "size", "pairs", "whole"),
    [(16, 128, 64, True), (2, 128, 32, False), (3, 22, 4, True), (5, 6, 3, False), (1, 2, 1, True)],
)
def test_equals_fp64(on_kernels, count, size, pairs, whole):
    on_kernels(_check, count, size, pairs, whole)


@pytest.mark.gpu
@pytest.mark.parametrize("whole", [False, True])
def test_glm45s_many_heads(whole):
    _check(torch.device("cuda"), 96, 128, 32, whole)


def _check_operators(device):
    heads, weight, *others = inputs = make_inputs(device, 2, 8, 2, False, length=1)
    torch.library.opcheck(operators.forward, inputs)
    torch.library.opcheck(operators.backward, (torch.randn_like(heads), heads.detach(), weight.detach(), *others))
    with pytest.raises(ValueError, match="cannot take heads"):
        operators.norm_and_rotate(heads, weight[1:], *others)
    operators.norm_and_rotate(heads[:0], weight, *others).sum().backward()
    assert not weight.grad.any()


def test_opcheck_refusals_and_no_tokens(on_kernels):
    on_kernels(_check_operators)
