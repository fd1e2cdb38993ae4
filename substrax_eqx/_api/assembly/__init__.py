"""The one place that puts the parts of a run together."""
