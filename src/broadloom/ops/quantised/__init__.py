"""FP8 products, and frozen weights in NF4."""
