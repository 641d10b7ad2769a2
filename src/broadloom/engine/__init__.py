"""Flat state, the schedule runner, the optimizer and the drop-in `shard`."""
