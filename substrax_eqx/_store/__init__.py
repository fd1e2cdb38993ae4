"""The run directory: checkpoints, history and resuming."""
