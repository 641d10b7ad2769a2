"""What a run records and shows as it goes."""
