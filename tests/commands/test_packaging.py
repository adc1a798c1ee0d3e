import os
import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT, SMALL, read_rows


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_wheel_and_a_git_install_carry_the_configs_and_train_anywhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("moe", "conf", "recipes", "scripts"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"],
    ):
        run("git", *step, cwd=source)

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # the wheel from the sdist
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    run(sys.executable, "-m", "pip", *install, f"git+{source.as_uri()}")
    in_wheel = {name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if name.startswith("moe/")}
    assert in_wheel == {str(file.relative_to(site)) for file in (site / "moe").rglob("*") if file.is_file()}
    assert sum(name.endswith(".yaml") for name in in_wheel) == len(list(source.rglob("*.yaml")))
    assert (site / "bin/moe-slurm.sbatch").read_text() == (ROOT / "scripts/slurm.sbatch").read_text()

    # Only the installed copy has this recipe, so the checkout cannot stand in for it.
    shutil.copy(site / "moe/_data/recipes/smoke.yaml", site / "moe/_data/recipes/installed.yaml")
    run(site / "bin/moe", "train", *SMALL, "recipe=installed", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert len(read_rows(next(tmp_path.glob("outputs/*/*")))) == 4
