"""From loaders to blocks of batches that a program can index."""
