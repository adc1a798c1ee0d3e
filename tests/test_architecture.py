import ast
import re

import pytest

from tests.support import ROOT

LEVELS = [
    ["commands"],
    ["evaluate"],
    ["report", "plan", "verify"],
    ["training"],
    ["runs"],
    ["hub"],
    ["interop"],
    ["model", "data"],
    ["parallel", "routing", "experts"],
    ["kernels"],
    ["config", "plugins"],
    ["registry", "atomic", "internals"],
    ["errors", "__version__"],
]
DEPTH = {part: depth for depth, parts in enumerate(LEVELS) for part in parts}
PACKAGE = ROOT / "moe"
FILES = sorted(file for file in PACKAGE.rglob("*.py") if file.parent != PACKAGE or file.stem[0] != "_")


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def part_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


@pytest.mark.parametrize("part", sorted(set(map(part_of, FILES))))
def test_imports_run_one_way(part):
    imported = [name for file in FILES if part_of(file) == part for name in imports(file)]
    assert [name for name in imported if name[0] == "moe" and DEPTH[name[1]] < DEPTH[part]] == []
    if part not in ("commands", "training"):
        assert not {"hydra", "omegaconf", "lightning", "wandb"} & {name[0] for name in imported}


def test_private_parts_of_torch_and_lightning_are_used_only_where_that_is_said():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\._(version|parameters|buffers|modules)\b|\.fit_loop\b")
    for file in (file for file in FILES if file.name != "internals.py"):
        ours = [name for name in imports(file) if name[0] in ("torch", "lightning")]
        assert not private.search(file.read_text()) and not [n for n in ours if any(p[0] == "_" for p in n)], file


def test_no_folder_is_crowded():
    for folder in {file.parent for file in FILES}:
        assert sum(file.parent == folder and file.stem != "__init__" for file in FILES) <= 13, folder
