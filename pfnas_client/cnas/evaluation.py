"""Scores candidates here, or on a Ray cluster. One that fails is recorded, not raised."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from latency_tables.base.extras import require
from latency_tables.errors import LatlabError, ServerError
from latency_tables.spaces.space import Space
from pfnas_client.search.accuracy import Accuracy, Source, SourceOptions, open_accuracy

Evaluation = dict[str, Any]  # `arch`, and either `accuracy` or `error`
Evaluate = Callable[[list[str]], Iterator[Evaluation]]


@contextmanager
def evaluator(
    source: Source, space: Space, options: SourceOptions, ray_address: str | None
) -> Iterator[Evaluate]:
    accuracy = open_accuracy(
        source, space, options
    )  # here in any case, so that a bad one fails at once
    if ray_address is None:
        yield lambda archs: (_evaluate(accuracy, space, arch) for arch in archs)
        return
    require("ray", "--ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    try:
        ray.init(address=ray_address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ServerError(f"no Ray cluster answers at {ray_address}: {error}") from None
    task = ray.remote(num_gpus=int(options.provider != "cpu"), max_calls=0)(_evaluate_there)
    setting = (source, json.dumps(space.spec), options, str(Path.cwd()))

    def evaluate(archs: list[str]) -> Iterator[Evaluation]:
        for arch, pending in [(arch, task.remote(setting, arch)) for arch in archs]:
            try:
                yield ray.get(pending)
            except (
                ray.exceptions.RayTaskError,
                ray.exceptions.WorkerCrashedError,
                ray.exceptions.OutOfMemoryError,
            ) as error:
                yield {"arch": arch, "error": str(error).strip()[-500:]}
            except ray.exceptions.RayError as error:
                raise ServerError(f"the Ray cluster failed: {error}") from None

    try:
        yield evaluate
    finally:
        ray.shutdown()


def _evaluate(accuracy: Accuracy, space: Space, arch: str) -> Evaluation:
    try:
        return {"arch": arch, "accuracy": float(accuracy(space.encode([arch]))[0])}
    except LatlabError as error:
        return {"arch": arch, "error": str(error)}


def _evaluate_there(setting: tuple[Any, ...], arch: str) -> Evaluation:
    return _evaluate(*_opened_there(*setting), arch)


@lru_cache(maxsize=1)
def _opened_there(
    source: Source, spec: str, options: SourceOptions, folder: str
) -> tuple[Accuracy, Space]:
    if Path(folder).is_dir():  # relative paths mean what they meant to the caller
        os.chdir(folder)
    space = Space(json.loads(spec))
    return open_accuracy(source, space, options), space
