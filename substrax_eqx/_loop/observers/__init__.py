"""What happens between steps: validation, the best run, callbacks, logs and checkpoints."""
