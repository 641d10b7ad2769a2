"""The transformer, its parallel layers and the sources of its weights."""
