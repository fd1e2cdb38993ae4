"""The pure, traced programs, and the cache of their executables."""
