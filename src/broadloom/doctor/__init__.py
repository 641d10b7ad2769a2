"""Checks and measures a machine, or a whole job, before hours are spent on it."""
