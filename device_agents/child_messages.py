"""What a measurer and its child process say to each other, as one line of JSON each.

    Open     ->  Opened
    Probe    ->  Started, then Probed
    Measure  ->  Started, any number of Progress, then Measured

`Failed` can take the place of any reply, and is then the last.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from device_agents.settings import Settings
from latency_tables.protocol.messages import Item, Message, Visit
from latency_tables.protocol.target import Target


class Open(Message):
    """Asks the child to load its runtime."""

    kind: Literal["open"] = "open"
    settings: Settings


class Turn(Message):
    """A request that needs the machine to itself."""

    model_file: Path | None
    """The model to run, unless the child is to write it."""
    lock_patience_s: float | None
    """How long to wait for the machine's lock. None means for ever."""
    timeout_s: float
    """How long the work may go without a reply, once it has started."""


class Probe(Turn):
    """Asks the child to show that its runtime works, on a small network."""

    kind: Literal["probe"] = "probe"


class Measure(Turn):
    """Asks for one visit."""

    kind: Literal["measure"] = "measure"
    item: Item


class Opened(Message):
    """Says that the runtime has accepted its settings."""

    kind: Literal["opened"] = "opened"
    format_to_fetch: str | None
    """The runtime's model format, if this machine lacks the package that writes it."""
    probe_network: list[dict[str, Any]]


class Started(Message):
    """Says that the child has the machine's lock, so that the timeout runs from now."""

    kind: Literal["started"] = "started"


class Progress(Message):
    """Says that one part of a long visit is done, so that the timeout starts again."""

    kind: Literal["progress"] = "progress"


class Probed(Message):
    """Says that the runtime works, and which target it is."""

    kind: Literal["probed"] = "probed"
    target: Target


class Measured(Message):
    """Carries a visit, and the time that it took, with loading and unloading the model."""

    kind: Literal["measured"] = "measured"
    visit: Visit
    cost_s: float


FailureCause = Literal["machine busy", "device away", "refused", "runtime broken"]


class Failed(Message):
    """Says why a request failed. A child whose runtime is broken must be replaced."""

    kind: Literal["failed"] = "failed"
    cause: FailureCause
    text: str


Request = Open | Probe | Measure
Reply = Opened | Started | Progress | Probed | Measured | Failed

REQUESTS: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="kind")])
REPLIES: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])


def as_line(message: Request | Reply) -> bytes:
    """Returns a message as it is written to the pipe."""
    return message.model_dump_json().encode() + b"\n"
