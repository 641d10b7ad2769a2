"""Where weights come from: a seed, or files in the layouts and formats that families publish."""
