"""Groups of ranks, collectives, streams and the emulated link."""
