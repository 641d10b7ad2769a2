"""Run folders, checkpoints that don't depend on the layout, and the export to Hugging Face's format."""

from broadloom.checkpoint.exporting import export
from broadloom.checkpoint.run import Run
from broadloom.checkpoint.weights import open_weights

__all__ = ["Run", "export", "open_weights"]
