"""A grid of runs that share their programs."""
