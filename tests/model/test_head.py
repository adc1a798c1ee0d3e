import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from moe.model import head
from tests.support import assert_close


@pytest.fixture(autouse=True)
def chunks_of_six_tokens(monkeypatch):
    monkeypatch.setattr(head, "_CHUNK_LOGITS", 6 * 50)  # of 21, so the last chunk is short


def problem(dtype=torch.float32, device="cpu"):
    hidden = (5 * torch.randn(3, 7, 8, device=device)).to(dtype).requires_grad_()
    targets, counted = torch.randint(50, (3, 7), device=device), torch.rand(3, 7, device=device) < 0.7
    return head.Head(8, 50).to(device, dtype), hidden, targets.masked_fill(~counted, -100), counted


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_chunks_give_the_whole_loss_and_gradients(device, dtype, tolerance):
    module, hidden, targets, counted = problem(dtype, device)
    losses = module(hidden, targets, counted)
    (losses.total / 3).backward()

    exact, weight = (each.detach().double().requires_grad_() for each in (hidden, module.weight))
    expected = F.cross_entropy(F.linear(exact, weight).mT, targets, reduction="none")
    (expected.sum() / 3).backward()
    assert_close(losses._asdict(), {"total": expected.sum(), "by_token": expected}, tolerance)
    assert_close(hidden.grad, exact.grad, tolerance)
    assert_close(module.weight.grad, weight.grad, tolerance)
    assert not hidden.grad[~counted].any()


def test_no_tensor_is_larger_than_the_matrix():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            sizes.append((result := function(*args, **kwargs or {})).numel())
            return result

    module, *inputs = problem()
    with Sizes():
        module(*inputs).total.backward()
    assert max(sizes) == 50 * 8 < 21 * 50


@pytest.mark.parametrize(("grad", "frozen", "products"), [(True, False, 3), (True, True, 2), (False, False, 1)])
def test_it_makes_only_the_products_that_are_needed(grad, frozen, products):
    module, *inputs = problem()
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with torch.set_grad_enabled(grad), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        total = module.requires_grad_(not frozen)(*inputs).total
        if grad:
            total.backward()
    assert counter.get_total_flops() == products * 2 * 21 * 8 * 50


def test_a_second_backward_pass_is_refused():
    module, *inputs = problem()
    total = module(*inputs).total
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
