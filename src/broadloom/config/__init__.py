"""The YAML schema and the description of a model. No torch."""
