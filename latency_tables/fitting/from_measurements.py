"""A table from whole nets that someone has already measured."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latency_tables.base.arrays import Floats
from latency_tables.errors import InputError, listing
from latency_tables.fitting import judging
from latency_tables.fitting.drift import is_sorted
from latency_tables.fitting.model import Visits, fit_rows
from latency_tables.fitting.traits import Traits
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.layout import lay_out
from latency_tables.spaces.space import Space
from latency_tables.tables.block_table import Table
from latency_tables.tables.file import make_table

MIN_NETS = 10
_FOLDS = 10
_ENOUGH_HELD_OUT = 400
_FEW_ROWS = 100  # below this, choosing the scales on all rows would flatter the held-out error


def fit_table(
    space: Space,
    nets: Encoded,
    ms: Floats,
    resolutions: Sequence[int] | None = None,
    source: dict[str, Any] | None = None,
) -> Table:
    """Rows are taken to be in the order they were measured. By default it covers their sizes."""
    if not np.all((ms > 0) & (ms < np.inf)):
        raise InputError("every latency must be a positive number")
    measured = np.unique(nets[:, -1]).tolist()
    codes = np.column_stack([space.choices.normalise(nets[:, :-1]), nets[:, -1]])
    net_of = np.unique(codes, axis=0, return_inverse=True)[1].ravel()
    if (distinct := len(set(net_of.tolist()))) < MIN_NETS:
        raise InputError(
            f"a fit needs at least {MIN_NETS} different nets, and there are {distinct}; "
            f"measure {MIN_NETS - distinct} more, chosen at random"
        )
    wanted = space.at(resolutions or measured)
    _require_span(measured, wanted.resolutions, distinct)
    traits = Traits(lay_out(space.at({*measured, *wanted.resolutions})))
    visits = Visits(traits.usage(nets), ms, np.ones(len(ms)), np.zeros(len(ms), np.intp))
    drifts = not is_sorted(ms)
    fit = fit_rows(traits, visits, drifts=drifts)

    # Repeats of one net share a fold, or they would vouch for each other.
    fold_of = (np.random.default_rng(0).permutation(distinct) % _FOLDS)[net_of]
    tested, columns = [], []
    for fold in range(_FOLDS):
        rest, held = visits[np.flatnonzero(fold_of != fold)], np.flatnonzero(fold_of == fold)
        scales = fit.scales if len(ms) >= _FEW_ROWS else None
        partial = fit_rows(traits, rest, drifts=drifts, scales=scales)
        usage = visits.usage[held]
        predicted = usage @ partial.row_ms
        doubt = (usage @ partial.draws).std(axis=1) / predicted
        columns.append([ms[held], predicted, doubt, usage @ judging.macs_line(traits, rest)])
        tested += held.tolist()
        if len(tested) >= _ENOUGH_HELD_OUT:
            break
    held_out = judging.HeldOut(space.texts(nets[tested]), *np.hstack(columns))

    row_ms = np.where(traits.unseen(visits.usage.sum(axis=0) > 0), np.nan, fit.row_ms)
    layout = lay_out(wanted)
    row_of = {key: at for at, key in enumerate(traits.layout.keys)}
    kept = [row_of[key] for key in layout.keys]
    return make_table(
        layout,
        row_ms[kept],
        {"kind": "fit", "measurements": len(ms)} | (source or {}),
        error=judging.summary(held_out, "cross-validation"),
        spread=judging.calibrated(traits, fit, held_out).of_rows(kept),
        test=held_out.listed(),
    )


def _require_span(measured: list[int], wanted: Sequence[int], nets: int) -> None:
    """A few random nets miss the ends of their range by chance. Many never do."""
    low, high = measured[0], measured[-1]
    margin = (high - low) * MIN_NETS / nets
    if beyond := [r for r in wanted if not low - margin <= r <= high + margin]:
        raise InputError(
            f"resolutions {listing(beyond)} are too far from those measured ({listing(measured)}); "
            f"measure a few nets at {listing(sorted({beyond[0], beyond[-1]}))} too"
        )
