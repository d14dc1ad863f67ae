"""The errors latlab raises on purpose. The CLI and the HTTP layer each translate them once."""

from collections.abc import Iterable


class LatlabError(Exception):
    """Base of every expected failure. Its text is meant for the user."""


class InputError(LatlabError, ValueError):
    """An arch, file or setting that cannot be used as given."""


class NotCoveredError(InputError):
    """A valid arch that a table has no number for."""


class NotFoundError(LatlabError, LookupError):
    """A device, space, table or job that does not exist."""


class ConflictError(LatlabError):
    """A request that fits several things, or that the current state rules out."""


class ForbiddenError(LatlabError):
    """A request that the caller's token does not allow."""


class BusyError(LatlabError):
    """More work than a queue accepts. It is worth trying again later."""


class MeasurementError(LatlabError):
    """A runtime or device could not give a trustworthy timing."""


class DeviceUnavailableError(MeasurementError):
    """The hardware is away for now. The work is worth trying again."""


class ServerError(LatlabError):
    """The server cannot be reached, or failed."""


# How the server tells a client which of them it was.
STATUSES: dict[int, type[LatlabError]] = {
    403: ForbiddenError,
    404: NotFoundError,
    409: ConflictError,
    422: InputError,
    429: BusyError,
}


def listing(values: Iterable[object]) -> str:
    """What exists, for the end of an error message."""
    return ", ".join(str(value) for value in values) or "none"


def excerpt(value: object, limit: int = 120) -> str:
    """A user's value, quoted and cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
