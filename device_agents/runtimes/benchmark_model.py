"""Reads what TFLite's `benchmark_model` prints, in any of its generations."""

import re
from dataclasses import dataclass

from latency_tables.errors import MeasurementError
from latency_tables.protocol.messages import MAX_LOG_CHARS, Summary

_NUMBER = r"\d+(?:\.\d+)?(?:e[+-]?\d+)?"
_PHASE = "Running benchmark for at least"
_CLASSIC_END = re.compile(rf"timings in us:.*(?:no stats|Inference(?: \(avg\))?): ({_NUMBER})\s")
_COMPILED_END = re.compile(rf"Inference \(avg\): +({_NUMBER}) ms \(\d+ runs\)")
_FAILURES = {
    r"Benchmarking failed|[Ff]ailed to invoke": "benchmark_model failed",
    r"Unconsumed cmdline flags": "benchmark_model ignored a flag",
    r"will not be executed by the delegate": "the delegate took no ops",
}


@dataclass(frozen=True)
class Transcript:
    mean_us: float
    median_us: float | None
    runs: int | None
    max_us: float | None
    profiled_ops: int | None
    delegated: dict[str, bool]  # each delegate that took ops, and whether it took all

    def summary(self) -> Summary:
        if self.median_us is None:
            return Summary(statistic="mean", value_ms=self.mean_us / 1000, runs=self.runs)
        return Summary(statistic="median", value_ms=self.median_us / 1000, runs=self.runs)


def failure(cause: str, log: str) -> MeasurementError:
    return MeasurementError(f"{cause}. The output was:\n{log[-MAX_LOG_CHARS + 500 :] or '(empty)'}")


def is_transcript(log: str) -> bool:
    return _PHASE in log or "STARTING!" in log


def read_transcript(log: str, delegate: str | None = None) -> Transcript:
    for pattern, cause in _FAILURES.items():
        if re.search(pattern, log):
            raise failure(cause, log)
    if classic := _CLASSIC_END.search(log):
        mean_us = float(classic[1])
    elif compiled := _COMPILED_END.search(log):
        mean_us = float(compiled[1]) * 1000
    else:
        raise failure("benchmark_model's output ends before its summary", log)

    # The first phase is the warm-up, and a later `count=` line is the profiler's.
    phases = log.split(_PHASE)
    line = re.search(r"^(?:INFO: )?(count=.*)$", phases[2], re.MULTILINE) if phases[2:] else None
    stats = {k: float(v) for k, v in re.findall(rf"(\w+)=({_NUMBER})", line[1])} if line else {}
    mean_us = stats.get("avg", stats.get("curr", mean_us))  # identical runs print only `curr`
    if min(mean_us, stats.get("median", 1), stats.get("count", 1)) <= 0:
        raise failure("benchmark_model reported no time", log)

    delegated = {
        name.lower(): taken == total
        for taken, total, name in re.findall(
            r"Replacing ([1-9]\d*) out of (\d+) node\(s\) with delegate \(TfLite(\w+?)Delegate", log
        )
    } | {
        name.lower(): extent == "completely"
        for name, extent in re.findall(
            r"Explicitly applied (\w+) delegate, and the model graph will be (\w+) executed", log
        )
    }
    if delegate and delegate not in delegated:
        raise failure(f"the {delegate} delegate took no ops", log)
    nodes = re.findall(r"(\d+) nodes observed", log)
    return Transcript(
        mean_us=mean_us,
        median_us=stats.get("median"),
        runs=int(stats["count"]) if stats else None,
        max_us=stats.get("max"),
        profiled_ops=int(nodes[-1]) if nodes else None,
        delegated=delegated,
    )
