"""`backend.attention=flash`: when it is taken or refused, and on a Hopper GPU with `flash-attn-4`, what it computes."""

import sys
from types import SimpleNamespace

import pytest
import torch

from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.errors import UserError
from moe.kernels.attention.flash import HEAD_SIZES, choose_attention
from moe.kernels.policy import KernelPolicy
from moe.model.attention.attending import attend
from moe.training.building import outline_decoder
from tests.model.test_attending import SCALE, by_definition
from tests.support import SMALL, assert_close

FLASH = *SMALL, "backend.attention=flash", "model.head_dim=64", "trainer.precision=bf16"


@pytest.mark.parametrize(
    ("overrides", "capability", "words"),
    [
        ("model.head_dim=32", (9, 0), "takes heads of"),
        ("data.document_mask=true", (9, 0), "packed documents"),
        ("trainer.precision=fp32", (9, 0), "computes in bf16"),
        ("", (8, 0), "needs a Hopper GPU"),
        ("", (9, 0), "needs the package flash-attn-4"),
    ],
)
def test_refusals(monkeypatch, overrides, capability, words):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    with pytest.raises(UserError, match=words):
        choose_attention(compose([*FLASH, *overrides.split()]), torch.device("cuda"))


@pytest.mark.parametrize(
    ("overrides", "package", "chosen"),
    [
        ("", "whole", "flash"),
        ("", "absent", "sdpa"),
        ("", "stub", "sdpa"),
        ("backend.attention=sdpa", "whole", "sdpa"),
        ("data.document_mask=true", "whole", "sdpa"),
        ("data.seq_len=1024", "whole", "sdpa"),
        ("model.compile=true", "whole", "sdpa"),
        ("backend.name=reference", "whole", "sdpa"),
    ],
)
def test_auto_takes_it_where_it_is_installed_and_faster(monkeypatch, overrides, package, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    packages = {"whole": SimpleNamespace(flash_attn_func=print), "stub": SimpleNamespace(), "absent": None}
    monkeypatch.setitem(sys.modules, "flash_attn.cute", packages[package])
    config = compose(["recipe=glm45_2b", "backend=triton", "trainer.precision=bf16", *overrides.split()])
    assert choose_attention(config, torch.device("cuda")) == chosen


def test_only_a_run_that_asks_for_it_has_it():
    asked, default = (outline_decoder(compose(list(each)), 256).layers[0].self_attn for each in (FLASH, SMALL))
    assert asked.kernels.flash and not default.kernels.flash


@pytest.fixture
def installed():
    pytest.importorskip("flash_attn.cute")
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "kv_heads"), list(zip(HEAD_SIZES, (2, 4), strict=True)))
def test_equals_its_definition(installed, size, kv_heads):
    leaves = [torch.randn(2, 333, heads, size).cuda().bfloat16().requires_grad_() for heads in (4, kv_heads, kv_heads)]
    ours = attend(*leaves, None, KernelPolicy(True, flash=True), SCALE)
    outputs = ours, by_definition(*leaves, None, torch.zeros(2, 333, device="cuda"), None)
    upstream = torch.randn_like(ours)
    results = [(each, *torch.autograd.grad(each, leaves, upstream.to(each.dtype))) for each in outputs]
    assert_close(*(dict(zip(("output", "query", "key", "value"), each, strict=True)) for each in results), 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", ["", "model.compile=true model.recompute=true"])
def test_verify_passes_as_a_graph(installed, capsys, overrides):
    main(["verify", "recipe=glm45_2b", "backend.attention=flash", *overrides.split()])
    output = capsys.readouterr().out
    assert "runs as a CUDA graph" in output and "All match" in output
