"""Loading a model to generate with, its prompt files, the server, and lm-eval."""
