"""What a model, an objective and an optimizer are, as frozen data. No torch."""
