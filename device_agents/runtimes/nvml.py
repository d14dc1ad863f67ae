"""Clocks, temperature and throttling of an NVIDIA card."""

from contextlib import suppress

import pynvml

from latency_tables.errors import InputError
from latency_tables.protocol.messages import Readings

# The power cap (0x4) is how a loaded card normally runs, so it is recorded but not waited out.
_SLOWDOWNS = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "a power brake"}


class Card:
    def __init__(self, uuid: str | None = None) -> None:
        try:
            pynvml.nvmlInit()
            self._handle = (
                pynvml.nvmlDeviceGetHandleByUUID(uuid)
                if uuid
                else pynvml.nvmlDeviceGetHandleByIndex(0)
            )
            self.name = str(pynvml.nvmlDeviceGetName(self._handle))
            self.driver = str(pynvml.nvmlSystemGetDriverVersion())
        except pynvml.NVMLError as error:
            raise InputError(f"the NVIDIA driver does not show the GPU: {error}") from error

    def _reasons(self) -> int:
        # Old drivers know the call only by its former name.
        for call in ("GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"):
            with suppress(pynvml.NVMLError):
                return int(getattr(pynvml, f"nvmlDevice{call}")(self._handle))
        return 0

    def slowdown(self) -> str | None:
        reasons = self._reasons()
        causes = [cause for bit, cause in _SLOWDOWNS.items() if reasons & bit]
        return f"the GPU is throttled by {causes[0]}" if causes else None

    def readings(self) -> Readings:
        readings: Readings = {"gpu_throttle_bits": self._reasons()}
        for name, call, which in (
            ("gpu_sm_mhz", pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            ("gpu_memory_mhz", pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            ("gpu_celsius", pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        ):
            with suppress(pynvml.NVMLError):
                readings[name] = call(self._handle, which)
        with suppress(pynvml.NVMLError):
            others = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            readings["gpu_processes"] = len(others)
        return readings
