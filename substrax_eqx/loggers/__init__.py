"""Loggers for `loggers=[...]`. Each imports its client when it is built."""

from ._json_lines import JSONLines
from ._protocol import Logger, RunInfo

__all__ = ["JSONLines", "Logger", "RunInfo"]
