import ast

import pytest

from tests.support import ROOT

LEVELS = [
    ["commands"],
    ["report"],
    ["interop", "training"],
    ["model", "data"],
    ["parallel", "routing", "experts"],
    ["kernels", "config"],
]
DEPTH = {package: depth for depth, packages in enumerate(LEVELS) for package in packages}


def imports(package):
    for file in (ROOT / "moe" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.split(".")


@pytest.mark.parametrize("package", DEPTH)
def test_imports_run_one_way(package):
    imported = list(imports(package))
    assert all(DEPTH[name[1]] >= DEPTH[package] for name in imported if name[0] == "moe")
    if package not in ("commands", "training"):
        assert not {"hydra", "omegaconf", "lightning", "wandb"} & {name[0] for name in imported}
