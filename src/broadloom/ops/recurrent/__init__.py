"""The parts of Gated DeltaNet."""
