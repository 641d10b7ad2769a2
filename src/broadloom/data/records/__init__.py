"""What a record means: its format, its sample, and the fields that are left unused."""
