"""Loggers for the server and the agent, whose messages repeat names that other people chose."""

import logging
import re

# These are all the control characters other than a tab and a line break.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escaping_logger(name: str) -> logging.Logger:
    """Returns the logger of that name, set up so that no message can control a terminal."""
    logger = logging.getLogger(name)
    logger.addFilter(_escape_record)  # Adding it a second time changes nothing.
    return logger


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _escaped(record.getMessage()), None
    if record.exc_info:
        record.exc_text = _escaped(logging.Formatter().formatException(record.exc_info))
    return True


def _escaped(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
