"""Products of tokens that are grouped by expert."""
