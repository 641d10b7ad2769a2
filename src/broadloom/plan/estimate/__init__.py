"""How much time and memory a job takes."""
