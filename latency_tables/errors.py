"""The errors that latlab raises on purpose, and helpers for their messages.

The command line turns them into exit statuses, and the server into HTTP statuses, each at one
place.
"""

from collections.abc import Iterable


class LatlabError(Exception):
    """The base of every expected failure. Its text is meant for the user."""


class InputError(LatlabError, ValueError):
    """An arch, a file or a setting cannot be used as it was given."""


class NotCoveredError(InputError):
    """An arch or a model is valid, but the table has no price for it."""


class NotFoundError(LatlabError, LookupError):
    """A device, space, table, model or job does not exist."""


class ConflictError(LatlabError):
    """A request fits several things, or the current state rules it out."""


class ForbiddenError(LatlabError):
    """The caller's token does not allow the request."""


class BusyError(LatlabError):
    """A queue is full. It is worth trying again later."""


class MeasurementError(LatlabError):
    """A runtime or a device could not give a trustworthy timing."""


class DeviceUnavailableError(MeasurementError):
    """The hardware is away for now. The work is worth trying again."""


class ServerError(LatlabError):
    """The server or its database cannot be reached, or has failed."""


STATUSES: dict[int, type[LatlabError]] = {
    403: ForbiddenError,
    404: NotFoundError,
    409: ConflictError,
    422: InputError,
    429: BusyError,
}
"""The HTTP status that a server sends for each error, and from which a client raises it again."""


def listing(values: Iterable[object]) -> str:
    """Returns the values separated by commas, or "none", for a message that says what exists."""
    return ", ".join(str(value) for value in values) or "none"


def excerpt(value: object, limit: int = 120) -> str:
    """Returns a user's value for a message: quoted, and cut to `limit` characters."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
