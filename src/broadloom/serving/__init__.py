"""Loading a model to generate with, and the files that hold its prompts."""
