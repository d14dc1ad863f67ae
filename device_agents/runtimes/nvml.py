"""Finds the NVIDIA card that CUDA is using, and reads its clocks, temperature and throttling."""

import ctypes
import sys
from contextlib import suppress
from typing import Any
from uuid import UUID

from latency_tables.errors import InputError
from latency_tables.protocol.target import Scalar

# These are bits of NVML's reasons for a lowered clock. The power cap (0x4) is how a loaded card
# normally runs, so it is recorded but not waited out.
_SLOWDOWNS = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "a power brake"}
_FIRST_WITH_TF32 = (8, 0)  # This is Ampere's compute capability.
_UUID_BYTES = 16


def cuda_device_uuid(index: int) -> str:
    """Returns the UUID of the device that CUDA numbers `index` in this process.

    NVML's numbers will not do. They ignore CUDA_VISIBLE_DEVICES, and are in another order.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise InputError("there is no NVIDIA driver on this machine") from None
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(_UUID_BYTES)
    # Each call returns 0 for success. Only the second version knows the slices of a MIG card.
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.pointer(device), index)
        or driver.cuDeviceGetUuid_v2(uuid, device)
    ):
        raise InputError(f"CUDA finds no GPU {index}; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return str(UUID(bytes=uuid.raw))


class Card:
    """An NVIDIA card, or a MIG slice of one, found by the UUID that CUDA gives for it."""

    def __init__(self, uuid: str) -> None:
        try:
            import pynvml
        except ModuleNotFoundError:
            raise InputError("measuring on an NVIDIA GPU needs: pip install nvidia-ml-py") from None

        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            device, self._whole_card = self._find(uuid)
            self.name = str(pynvml.nvmlDeviceGetName(device))
            self.driver = str(pynvml.nvmlSystemGetDriverVersion())
        except pynvml.NVMLError as error:
            raise InputError(f"the NVIDIA driver does not show the GPU: {error}") from error

    def _find(self, uuid: str) -> tuple[Any, Any]:
        """Returns NVML's handles of the device and of its whole card, which has the sensors."""
        try:
            card = self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except self._nvml.NVMLError:
            mig_slice = self._nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
            return mig_slice, self._nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig_slice)
        return card, card

    def require_tf32(self) -> None:
        """Raises an InputError if the card has no TF32 arithmetic."""
        capability = self._nvml.nvmlDeviceGetCudaComputeCapability(self._whole_card)
        if tuple(capability) < _FIRST_WITH_TF32:
            raise InputError(f"--tf32 needs an Ampere card or newer, and this is a {self.name}")

    def _throttle_bits(self) -> int | None:
        """Returns the reasons for a lowered clock, or None if the driver does not give them."""
        # Old drivers and old bindings know the call only by its former name.
        for call in ("GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"):
            with suppress(self._nvml.NVMLError, AttributeError):
                return int(getattr(self._nvml, f"nvmlDevice{call}")(self._whole_card))
        return None

    def slowdown(self) -> str | None:
        """Returns why the card is throttled right now, or None if it is not."""
        bits = self._throttle_bits() or 0
        causes = [cause for bit, cause in _SLOWDOWNS.items() if bits & bit]
        return f"the GPU is throttled by {causes[0]}" if causes else None

    def readings(self) -> dict[str, Scalar]:
        """Returns those of the card's sensors that the driver can read."""
        nvml, card = self._nvml, self._whole_card
        readings: dict[str, Scalar] = {}
        bits = self._throttle_bits()
        if bits is not None:
            readings["gpu_throttle_bits"] = bits
        for name, read, sensor in (
            ("gpu_sm_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
            ("gpu_memory_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM),
            ("gpu_celsius", nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
        ):
            with suppress(nvml.NVMLError):
                readings[name] = read(card, sensor)
        with suppress(nvml.NVMLError):
            readings["gpu_processes"] = len(nvml.nvmlDeviceGetComputeRunningProcesses(card))
        return readings
