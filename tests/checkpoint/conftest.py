import logging
import shutil

import pytest

from tests.checkpoint.runs import train


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A finished run with checkpoints at steps 2 and 4. Tests only read it."""
    return train(tmp_path_factory.mktemp("unbroken") / "run")


@pytest.fixture
def run(unbroken, tmp_path):
    """A copy of that run, and of its data."""
    return shutil.copytree(unbroken.parent, tmp_path / "copy") / "run"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, logger="broadloom")
    return caplog
