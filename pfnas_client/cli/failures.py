"""Turns whatever ends a command early into a message for the user."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from latency_tables.errors import LatlabError
from pfnas_client.cli.terminal import MessageStream


def explain(error: BaseException) -> str:
    """Returns the message for an error. Only a fault in the code itself gets a traceback."""
    if isinstance(error, LatlabError):
        return str(error)
    if isinstance(error, OSError):
        reason = error.strerror or str(error)
        return f"{error.filename}: {reason}" if error.filename else reason
    if isinstance(error, MemoryError):
        return "this machine ran out of memory"
    return "an unexpected error occurred.\n" + "".join(traceback.format_exception(error)).rstrip()


@contextmanager
def logging_briefly(messages: MessageStream) -> Iterator[None]:
    """Prints the warnings of a private server and its agent, with their errors explained.

    It has no effect once logging is configured, as `serve`, `agent` or a user's code may do.
    """
    handler = logging.StreamHandler(messages)
    handler.setLevel(logging.WARNING)
    handler.setFormatter(_BriefFormatter())
    usual_handler, logging.lastResort = logging.lastResort, handler
    try:
        yield
    finally:
        logging.lastResort = usual_handler


class _BriefFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Returns the record's message, followed by the explanation of its exception."""
        message = record.getMessage().strip()
        error = record.exc_info[1] if record.exc_info else None
        return f"{message}: {explain(error)}" if error else message
