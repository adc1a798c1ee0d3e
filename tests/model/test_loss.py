import pytest
import torch
import torch.nn.functional as F

from moe.model import loss
from tests.support import assert_close


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
def test_chunks_give_the_whole_loss_and_gradient(monkeypatch, device, dtype, tolerance):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 4 * 50)  # 21 rows, so the last chunk is short
    logits = (5 * torch.randn(3, 7, 50, device=device)).to(dtype).requires_grad_()
    targets, mask = torch.randint(50, (3, 7), device=device), torch.rand(3, 7, device=device) < 0.7
    total = loss.cross_entropy_sum(logits, targets, mask)
    (total / 3).backward()

    exact = logits.detach().double().requires_grad_()
    expected = F.cross_entropy(exact[mask], targets[mask], reduction="sum")
    (expected / 3).backward()
    assert_close(total, expected, 1e-6)
    assert_close(logits.grad, exact.grad, tolerance)
    assert not logits.grad[~mask].any()


def test_it_keeps_no_fp32_logits_for_backward():
    kept, logits = [], torch.randn(2, 8, 50, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        loss.cross_entropy_sum(logits, torch.randint(50, (2, 8)), torch.ones(2, 8, dtype=torch.bool))
    assert [each.data_ptr() for each in kept if each.numel() > 16] == [logits.data_ptr()]
