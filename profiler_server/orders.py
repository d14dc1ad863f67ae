"""Turns a request for a table into a job, or says what that job would do."""

import secrets
import time
from typing import Any, NamedTuple

from latency_tables.base.identifiers import digest
from latency_tables.errors import InputError
from latency_tables.kernels import OPS
from latency_tables.protocol import messages
from latency_tables.spaces.layout import lay_out
from latency_tables.tables.block_table import describe
from latency_tables.tables.kernel_table import KernelTable, is_beyond_cover
from profiler_server import devices, earlier, queue, spaces, uploads
from profiler_server.lab import Lab
from profiler_server.routes.shapes import BuildRequest

_COVER_SECONDS = 5.0  # and as much again for each model


class Order(NamedTuple):
    job: dict[str, Any]  # columns of its row
    plan: dict[str, Any]  # what a dry run shows


def prepare(lab: Lab, body: BuildRequest) -> Order:
    with lab.database.read() as db:
        target = devices.resolve(db, body.device, body.target, time.time())
    is_kernels = isinstance(body.space, str) and body.space.strip().lower() == OPS
    job, plan = (_of_kernels if is_kernels else _of_blocks)(lab, body, target)
    job["request"] |= {"seconds": body.seconds, "seed": secrets.randbits(48)}
    job |= {"kind": "table", "target_id": target.id, "budget_s": body.seconds}
    job["request_key"] = digest([target.id, job["request_key"], body.seconds, body.fresh])
    return Order(job, plan | {"space": job["space"], "device": target.device, "target": target.id})


def submit(lab: Lab, order: Order) -> tuple[str, bool]:
    """The job, and whether it was already under way."""
    with lab.database.write() as db:
        if running := queue.open_with_key(db, order.job["request_key"]):
            return running, True
        return queue.submit(db, [], time.time(), **order.job), False


def _of_blocks(lab: Lab, body: BuildRequest, target: devices.Known) -> Order:
    from latency_tables.building.block_build import require_variety, usual_seconds

    if body.cover or body.extends:
        raise InputError(f"only a kernel table covers models: build {OPS!r}")
    whole = lab.spaces.resolve(body.space)
    require_variety(space := whole.at(body.resolutions))
    devices.require_fit(space, target.settings)
    layout = lay_out(space)
    with lab.database.read() as db:
        found = earlier.borrow(db, lab.spaces, target.id, layout, body.fresh)
    rows = [
        {"row": describe(recipe), "new": key not in found.blocks}
        for recipe, key in zip(layout.recipes, layout.keys, strict=True)
    ]
    job = {
        "space": space.name,
        "space_id": spaces.id_of(whole),
        "request_key": [space.key, space.resolutions],
        "request": {"resolutions": space.resolutions, "borrowed": found.timings},
    }
    seconds = body.seconds or usual_seconds(len(rows) - len(found.blocks), len(rows))
    return Order(job, {"rows": rows, "seconds": seconds})


def _of_kernels(lab: Lab, body: BuildRequest, target: devices.Known) -> Order:
    from latency_tables.building.kernel_build import DEFAULT_SECONDS

    if body.resolutions:
        raise InputError("a kernel table has no resolutions: it prices any")
    if messages.model_format(target.settings) is None:
        raise InputError(
            f"a kernel table prices model files, and {target.settings['runtime']} runs none"
        )
    base = _base(lab, body, target) if body.cover else None
    cover, missing = [], []
    for wanted in body.cover:
        model = lab.uploads.find(wanted.model)
        upload, _ = uploads.for_agent(model, wanted.shapes, target.settings)
        graph = lab.uploads.graph(wanted.model, wanted.shapes, target.settings["batch"])
        cover.append([upload, graph.plain()])
        missing += base.missing(graph) if base else []
    for name in filter(is_beyond_cover, missing):
        raise InputError(f"no table can price {name}; measure the model with `latlab bench`")
    job = {
        "space": OPS,
        "request_key": [base and base.id, [upload for upload, _ in cover]],
        "request": {"base": base and base.id, "cover": cover},
    }
    seconds = _COVER_SECONDS * (1 + len(cover)) * bool(missing)
    rows = [{"row": name, "new": True} for name in dict.fromkeys(missing)]
    plan = {"rows": rows, "seconds": seconds if base else body.seconds or DEFAULT_SECONDS}
    return Order(job, plan | {"extends": base and base.id})


def _base(lab: Lab, body: BuildRequest, target: devices.Known) -> KernelTable | None:
    """The table to add to: the one named, or else the target's latest."""
    lab.refresh()
    own = (
        s["id"] for s in lab.catalogue.summaries if (s["space"], s["target_id"]) == (OPS, target.id)
    )
    if not (table_id := body.extends or (None if body.fresh else next(own, None))):
        return None
    table = lab.shelf.load(lab.catalogue.find(table_id)["id"])
    if not isinstance(table, KernelTable):
        raise InputError(f"table {table_id} is of {table.space.name}, and no kernel table")
    for key, value in table.target.items():
        if key not in ("device", "abilities") and value != target.settings.get(key):
            raise InputError(
                f"table {table_id} is of another target: {key} is {target.settings.get(key)}, and "
                f"was {value}. Build a new table, under another name"
            )
    return table
