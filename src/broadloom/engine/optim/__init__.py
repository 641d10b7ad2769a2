"""The optimizers, over a rank's shards."""
