"""Runnable examples: `python -m substrax_eqx.examples.<name>`."""
