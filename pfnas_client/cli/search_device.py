"""Opens the device on which a search measures its samples or its winners."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from latency_tables.errors import InputError, MeasurementError, excerpt, listing
from pfnas_client.cli.connecting import open_device
from pfnas_client.cli.output import job_progress
from pfnas_client.cli.target_options import GivenOptions, settings_like

if TYPE_CHECKING:
    from latency_tables import Space, Table
    from pfnas_client.results import DeviceEntry, Latency

_VISITS_TO_VERIFY = 9


class DeviceChoice(NamedTuple):
    """The options that say where to measure."""

    server: str | None
    device: str | None
    settings: GivenOptions

    @property
    def is_given(self) -> bool:
        """Whether the user named a device or one of its settings."""
        return bool(self.device or self.settings)


class MeasureArchs(Protocol):
    """Measures archs afresh, and returns a result for each."""

    def __call__(self, archs: list[str], visits: int = ...) -> Sequence["Latency"]: ...


def require_latency_budget(budget_in: str) -> None:
    """Raises an InputError for a kind of budget that no device can measure."""
    if budget_in != "latency":
        raise InputError(f"only a latency budget can be measured, not one in {budget_in}")


@contextmanager
def measuring(
    choice: DeviceChoice, space: "Space", table: "Table | None"
) -> Iterator[MeasureArchs]:
    """Opens the device with the settings that the table was measured with.

    A search opens it before its work, so that a device which cannot measure says so at once.
    """
    # Without --device, a server only supplies the table, and this machine measures.
    server = choice.server if choice.device else None
    settings = settings_like(table.target if table else None, choice.settings, bool(server))
    with open_device(server, choice.device, settings) as (client, where):
        if server:
            _require_offered(client.devices(), str(choice.device), settings)

        def measure(archs: list[str], visits: int = _VISITS_TO_VERIFY) -> Sequence["Latency"]:
            with job_progress("Measuring") as show:
                return client.benchmark(
                    space, archs, visits=visits, fresh=True, progress=show, **where
                )

        yield measure


def _require_offered(devices: Sequence["DeviceEntry"], name: str, settings: GivenOptions) -> None:
    """Raises a MeasurementError unless the server's device has a target with these settings."""
    from pfnas_client.results import targets_of

    by_name = {device["name"]: device for device in devices}
    if name not in by_name:
        raise MeasurementError(f"unknown device {excerpt(name)}; there are {listing(by_name)}")
    offered = targets_of(by_name[name])
    if not any(settings.items() <= target.settings().items() for target in offered):
        raise MeasurementError(
            f"the table is for {settings}, and {name} runs {offered[0].describe()}"
        )
