"""Flat state, the schedule runner and the optimizers."""
