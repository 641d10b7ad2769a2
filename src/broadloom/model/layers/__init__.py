"""The layers of a block, each built from its spec."""
