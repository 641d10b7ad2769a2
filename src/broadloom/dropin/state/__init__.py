"""How values get into the shards of a model, and out of them."""
