"""Keeping a library's needless log message from the user."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def muted(logger_name: str, text: str) -> Iterator[None]:
    """Inside, that logger drops each message that holds this text."""

    def is_news(record: logging.LogRecord) -> bool:
        return text not in str(record.msg)

    logger = logging.getLogger(logger_name)
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)
