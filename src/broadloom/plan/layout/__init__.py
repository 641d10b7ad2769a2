"""Where things lie: ranks in a grid, units on pipeline ranks, and parameters in flat buffers."""
