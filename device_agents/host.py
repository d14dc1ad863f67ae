"""What the measuring process can learn about, and ask of, the machine it runs on."""

import ctypes
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from latency_tables.errors import InputError, listing

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def processor() -> str:
    with suppress(OSError):
        info = Path("/proc/cpuinfo").read_text()
        if name := re.search(r"^(?:model name|Model|Hardware)\s*: (.+)$", info, re.MULTILINE):
            model = re.search(r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)$", info, re.MULTILINE)
            # Cloud machines of different generations share a name.
            return name[1].strip() + (f" (family {model[1]}, model {model[2]})" if model else "")
    return platform.processor() or platform.machine()


def claim_cores(cores: list[int] | None, threads: int) -> list[int] | None:
    """Pins this process if asked. Returns the cores it is confined to, by us or by `taskset`."""
    everything = list(range(os.cpu_count() or 1))
    process = psutil.Process()
    if sys.platform == "darwin":
        if cores:
            raise InputError("--cores: macOS cannot pin a process")
        allowed = everything
    else:
        allowed = process.cpu_affinity()
        if cores:
            if not set(cores) <= set(allowed):
                raise InputError(
                    f"--cores {listing(cores)}: this process may use {listing(allowed)}"
                )
            process.cpu_affinity(allowed := sorted(set(cores)))
    if threads > len(allowed):
        raise InputError(f"--threads {threads}: there are only {len(allowed)} cores to run on")
    return allowed if cores or allowed != everything else None


def keep_freed_memory() -> None:
    """Has glibc reuse one model's pages for the next: page faults are a third of loading one."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def conditions() -> dict[str, float]:
    return {"load": round(psutil.getloadavg()[0], 2)}


def spare_bytes() -> int:
    return int(0.8 * psutil.virtual_memory().available)
