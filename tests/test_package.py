import os
import pkgutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.commands import write_small_run

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "name",
    [
        "cli.recall.recall",
        "cli.recall.recall_data",
        "config.keys.all_keys",
        "config.keys.section_in",
        "config.schema.Config",
        "config.values.Section",
        "plan.check.find_faults",
        "terminal.show_log",
    ],
)
def test_what_released_docs_and_examples_import_stays_where_it_is(name):
    assert callable(pkgutil.resolve_name(f"broadloom.{name}"))


def lend_requirements(site, name, extra=""):
    """Link what installing `name[extra]` would fetch from this environment into `site`. A CPU does without Triton."""
    for requirement in map(Requirement, next(metadata.distributions(name=name, path=[str(site)])).requires or ()):
        if requirement.name == "triton" or (requirement.marker and not requirement.marker.evaluate({"extra": extra})):
            continue
        ours = metadata.distribution(requirement.name)
        entries = {line.split(",")[0].split("/")[0] for line in ours.read_text("RECORD").splitlines()}
        new = [entry for entry in entries - {"..", "__pycache__"} if not (site / entry).is_symlink()]
        for entry in new:
            (site / entry).symlink_to(ours.locate_file(entry))
        for inner in [*[""] * bool(new), *requirement.extras]:
            lend_requirements(site, requirement.name, inner)


@pytest.mark.slow
def test_the_wheel_trains_a_native_model_with_no_extra_and_another_with_the_one_that_it_names(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    programs, (site,) = tmp_path / "venv/bin", tmp_path.glob("venv/lib/*/site-packages")
    install = ["install", "--quiet", "--no-deps", "--no-compile", "--ignore-installed"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--prefix", tmp_path / "venv", ROOT], check=True)
    write_small_run(tmp_path)

    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}

    def train(*overrides):
        command = [programs / "python", programs / "broadloom", "train", "run.yaml", "training.steps=2", *overrides]
        environment = os.environ | {"PYTHONPATH": ""}
        return subprocess.run(command, cwd=tmp_path, env=environment, text=True, capture_output=True).stderr

    assert files(site / "broadloom") == files(ROOT / "src/broadloom")
    lend_requirements(site, "broadloom")
    log = train()
    assert "native layers" in log and (tmp_path / "run/model/model.safetensors").exists(), log

    other = ["output=other", "model.architecture.model_type=stablelm"]
    log = train(*other)
    assert "pip install 'broadloom[transformers]'" in log and "Traceback" not in log, log
    lend_requirements(site, "broadloom", "transformers")
    log = train(*other)
    assert "transformers' layers" in log and (tmp_path / "other/model/model.safetensors").exists(), log
