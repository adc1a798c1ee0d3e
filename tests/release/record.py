"""Records what a release stores and computes, as the archive that test_promises.py holds later code to.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/record.py tests/release/COMMIT.tar.xz

The tests call the same functions, so a program that ran against the release runs against today's code.
"""

import contextlib
import inspect
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

import moe
from moe.commands.hydra_app import ROOT, compose
from moe.commands.main import main
from moe.interop import megatron, transformers

# With the default optim.eps, a gradient near zero magnifies rounding, and one run differs by 3e-5 between CPUs.
TINY = (
    "recipe=smoke logger=none trainer.accelerator=cpu trainer.checkpoint_every=2 data.path=text.txt data.seq_len=16 "
    "data.max_val_tokens=128 model.hidden=8 model.heads=2 model.layers=2 model.expert_width=8 model.init_std=0.2 "
    "moe.num_experts=4 topk.k=2 optim.eps=1e-5"
)
RUNS = {
    "adamw": f"{TINY} data.micro_batch=4",
    "muon_ep": f"{TINY} moe=qwen3 model.dense_layers=0 model.qkv_bias=false model.rotary_fraction=1 optim=muon "
    "parallel=ep trainer.devices=2",
    "tokenizer": f"{TINY} data.tokenizer=tokenizer balance=aux balance.z_coeff=0.01",
}
TYPED = (
    "",
    "moe=olmoe",
    "moe=deepseek_v3 router=softmax",
    "moe=glm45 topk=group_limited balance=none",
    "balance=bias",
    "model=tiny",
    "parallel=fsdp",
    "parallel=ep optim=muon",
    "optim=adamw backend=triton logger=csv",
)
COMMANDS = ("export", "plan", "report", "sample")


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(arguments)
    return output.getvalue()


def sampled(run):
    return printed("sample", run, "--prompt", "The ", "--tokens", "12", "--temperature", "0")


def logits_of(run):
    with torch.no_grad():
        return moe.load_model(run)(torch.arange(24).view(2, 12) * 7)


def layer_results(layer):
    hidden = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(1)).requires_grad_()
    output, stats = layer(hidden, torch.arange(6) < torch.tensor([[6], [4]]))
    losses = torch.stack([stats.aux_loss(), stats.aux_loss("sequence"), stats.z_loss()])
    (output[:, :4].square().sum() + losses.sum()).backward()
    layer.update_bias(stats.counts.sum(0), 0.01)
    results = {"output": output, "losses": losses, "hidden.grad": hidden.grad, **layer.state_dict()}
    results |= {f"stats.{index}": field for index, field in enumerate(stats)}
    results |= {f"{name}.grad": parameter.grad for name, parameter in layer.named_parameters()}
    return {name: tensor.detach().clone() for name, tensor in results.items()}


def make_layer():
    torch.manual_seed(0)
    return moe.MoELayer(
        8,
        4,
        moe=moe.MoEConfig(num_experts=8, num_shared=1, capacity_factor=1.0),
        topk=moe.TopKConfig(k=2, groups=4, keep_groups=2),
        router=moe.RouterConfig(score="sigmoid", scale=2.5, logit_bias=True),
        backend="auto",
    )


def megatron_results():
    logits = torch.randn(6, 8, generator=torch.Generator().manual_seed(2))
    probs, routing_map = megatron.fused_topk_with_score_function(logits, 2, False, 4, 2, 2.5, "sigmoid", logits[0] / 9)
    plain_map, scores = megatron.fused_compute_score_for_moe_aux_loss(logits, 2, "softmax")
    loss = megatron.fused_moe_aux_loss(scores, plain_map.sum(0), 6, 8, 2, 0.01)
    return {"probs": probs, "routing_map": routing_map, "plain_map": plain_map, "scores": scores, "loss": loss}


def signatures():
    """Of everything public: each argument's name, kind and default."""
    public = {name: getattr(module, name) for module in (moe, megatron, transformers) for name in module.__all__}
    public |= {name: getattr(moe.MoELayer, name) for name in ("forward", "update_bias")}
    return {
        name: [[each.name, each.kind.name, repr(each.default)] for each in inspect.signature(item).parameters.values()]
        for name, item in public.items()
        if callable(item)
    }


def flags():
    """Of the commands and the benchmark scripts."""
    texts = {command: printed(command, "--help") for command in COMMANDS}
    for script in (ROOT / "scripts").glob("benchmark_*.py"):
        texts[script.name] = " ".join(re.findall(r'add_argument\(\s*"([^"]+)"', script.read_text()))
    return {name: sorted(set(re.findall(r"--[a-z][a-z-]+", text))) for name, text in texts.items()}


def composed_configs():
    configs = {}
    for recipe in ["", *(f"recipe={file.stem}" for file in sorted((ROOT / "recipes").glob("*.yaml")))]:
        for typed in TYPED:
            with contextlib.suppress(ValueError):  # the release refuses this combination
                configs[f"{recipe} {typed}".strip()] = asdict(compose(f"{recipe} {typed}".split()))
    return configs


def write_inputs():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    text = "".join(f"The sum of {a} and {b} is {a + b}, naïvely.\n" for a in range(12) for b in range(12))
    Path("text.txt").write_text(text, encoding="utf-8")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=280, special_tokens=["</s>"], initial_alphabet=alphabet)
    )
    Path("tokenizer").mkdir()
    tokenizer.save("tokenizer/tokenizer.json")


def record():
    os.environ["MOE_CACHE"] = "cache"
    write_inputs()
    for name, overrides in RUNS.items():
        subprocess.run([sys.executable, ROOT / "train.py", *overrides.split(), f"hydra.run.dir={name}"], check=True)
    torch.save(make_layer(), "layer.pt")
    tensors = {"layer": layer_results(make_layer()), "megatron": megatron_results()}
    torch.save(tensors | {"logits": {name: logits_of(name) for name in RUNS}}, "tensors.pt")
    facts = {"samples": {name: sampled(name) for name in RUNS}, "signatures": signatures(), "flags": flags()}
    facts |= {"implementations": transformers.register(), "configs": composed_configs()}
    Path("facts.json").write_text(json.dumps(facts, indent=1))


if __name__ == "__main__":
    with (
        tarfile.open(Path(sys.argv[1]).resolve(), "w:xz") as archive,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):
        record()
        archive.add(".", filter=lambda entry: None if entry.name.endswith(".lock") else entry)
