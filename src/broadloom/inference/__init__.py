"""Joins generation to the checkpoints and data files that users name."""
