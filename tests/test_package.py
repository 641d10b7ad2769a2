import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.slow
def test_an_installed_wheel_trains_without_triton_or_the_extras(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True)
    write_small_run(tmp_path)
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "peft", "datasets", "wandb", "tensorboard"]))
import broadloom
broadloom.train("run.yaml")
print(broadloom.__file__)
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert Path(printed.strip()).is_relative_to(site)
    assert (tmp_path / "run/model/model.safetensors").exists()

    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}

    assert files(site / "broadloom") == files(ROOT / "src/broadloom")
