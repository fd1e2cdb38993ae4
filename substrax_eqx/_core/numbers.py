"""Tests of the numbers that users give."""

import numbers


def is_whole_number(value: object) -> bool:
    """Whether this is an integer of Python's or NumPy's, and not a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_count(value: object) -> bool:
    """Whether this is a whole number above 0."""
    return isinstance(value, numbers.Integral) and is_whole_number(value) and int(value) > 0


def next_multiple(value: int, period: int) -> int:
    """The least multiple of `period` above `value`."""
    return (value // period + 1) * period
