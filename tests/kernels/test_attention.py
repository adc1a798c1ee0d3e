"""Attention within documents, in Triton's interpreter and on a GPU."""

import itertools

import pytest
import torch

from moe.kernels.attention import operators
from moe.model.attention.attending import document_spans
from tests.model import test_attending
from tests.support import assert_close

SCALE = 0.3


def make_inputs(device, lengths, heads, kv_heads, size, value_size):
    documents = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in lengths])
    shapes = (heads, size), (kv_heads, size), (kv_heads, value_size)
    tensors = [torch.randn(*documents.shape, *shape, device=device).bfloat16().requires_grad_() for shape in shapes]
    return *tensors, document_spans(documents.to(device))


def each_alone(query, key, value, lengths):
    key, value = (each.double().repeat_interleave(query.shape[2] // key.shape[2], 2) for each in (key, value))
    outputs = []
    for row, sizes in enumerate(lengths):
        for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
            scores = torch.einsum("qhd,khd->hqk", query[row, start:end].double(), key[row, start:end]) * SCALE
            weights = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, value[row, start:end]))
    return torch.cat(outputs).unflatten(0, query.shape[:2])


def _check(device, lengths, *shape):
    *leaves, spans = make_inputs(device, lengths, *shape)
    outputs = operators.attend_within(*leaves, spans, SCALE), each_alone(*leaves, lengths)
    upstream = torch.randn_like(outputs[0])
    results = [(each, *torch.autograd.grad(each, leaves, upstream.to(each.dtype))) for each in outputs]
    assert_close(*(dict(zip(("output", "query", "key", "value"), each, strict=True)) for each in results), 1e-2)


@pytest.mark.parametrize(
    ("lengths", "shape"), [([[1, 40, 1, 1, 32], [75]], (2, 1, 16, 16)), ([[33, 31, 5]], (1, 1, 24, 6))]
)
def test_equals_each_document_alone_in_fp64(on_kernels, lengths, shape):
    on_kernels(_check, lengths, *shape)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 2, 128, 128), (4, 4, 64, 64), (4, 4, 192, 128), (2, 1, 256, 256)])
def test_long_sequences(shape):
    _check(torch.device("cuda"), [[2001], [1] * 2001, [128, 1000, 3, 870]], *shape)


@pytest.mark.parametrize("case", test_attending.CASES)
def test_windows_and_sinks_equal_their_definition(on_kernels, case):
    on_kernels(test_attending.check, *case)


def _check_operator(device):
    torch.library.opcheck(operators.forward, (*make_inputs(device, [[2, 3]], 2, 1, 16, 16), SCALE))


def test_opcheck(on_kernels):
    on_kernels(_check_operator)
