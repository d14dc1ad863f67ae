"""Evaluates nets here, or on a Ray cluster. A net that fails is recorded, and raises nothing."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from latency_tables.base.extras import require
from latency_tables.errors import LatlabError, ServerError
from latency_tables.spaces.space import Space
from pfnas_client.cnas.history import Evaluation
from pfnas_client.search.accuracy import Accuracy
from pfnas_client.search.sources import AccuracySource, SourceOptions, open_accuracy

Evaluate = Callable[[list[str]], Iterator[Evaluation]]
"""Takes archs, and yields their evaluations in the same order."""

_MAX_ERROR_CHARS = 500


class _WorkerSetup(NamedTuple):
    """What a Ray worker needs to open the accuracy source for itself."""

    source: AccuracySource
    options: SourceOptions
    space_json: str
    folder: str
    """The caller's current folder, which gives relative paths their meaning."""


def evaluate_here(accuracy: Accuracy, archs: list[str]) -> Iterator[Evaluation]:
    """Evaluates the archs in this process, each one only when its result is asked for."""
    for arch in archs:
        try:
            score = accuracy.score_afresh(accuracy.space.encode([arch]))
        except LatlabError as error:
            yield Evaluation(arch, error=str(error))
        else:
            yield Evaluation(arch, accuracy=score)


@contextmanager
def ray_cluster(
    address: str, source: AccuracySource, space: Space, options: SourceOptions
) -> Iterator[Evaluate]:
    """Connects to a cluster, and gives a function that evaluates archs on it in parallel."""
    require("ray", "--ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ServerError(f"no Ray cluster answers at {address}: {error}") from None
    gpus = 0 if options.provider == "cpu" else 1
    task = ray.remote(num_gpus=gpus, max_calls=0)(_evaluate_on_worker)
    setup = _WorkerSetup(source, options, json.dumps(space.spec), str(Path.cwd()))
    failures_of_one_net = (
        ray.exceptions.RayTaskError,
        ray.exceptions.WorkerCrashedError,
        ray.exceptions.OutOfMemoryError,
    )

    def evaluate(archs: list[str]) -> Iterator[Evaluation]:
        futures = [task.remote(setup, arch) for arch in archs]
        for arch, future in zip(archs, futures, strict=True):
            try:
                yield ray.get(future)
            except failures_of_one_net as error:
                yield Evaluation(arch, error=str(error).strip()[-_MAX_ERROR_CHARS:])
            except ray.exceptions.RayError as error:
                raise ServerError(f"the Ray cluster failed: {error}") from None

    try:
        yield evaluate
    finally:
        ray.shutdown()


def _evaluate_on_worker(setup: _WorkerSetup, arch: str) -> Evaluation:
    return next(evaluate_here(_open_on_worker(setup), [arch]))


@lru_cache(maxsize=1)
def _open_on_worker(setup: _WorkerSetup) -> Accuracy:
    if Path(setup.folder).is_dir():
        os.chdir(setup.folder)
    return open_accuracy(setup.source, Space(json.loads(setup.space_json)), setup.options)
