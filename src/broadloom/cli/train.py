"""`broadloom train`."""

from broadloom.cli.arguments import ConfigFile, Overrides, Ranks
from broadloom.training.launch import launch


def train(config: ConfigFile, overrides: Overrides = None, ranks: Ranks = None) -> None:
    """Train a model. The same command resumes a run that stopped."""
    launch(config, overrides or (), ranks)
