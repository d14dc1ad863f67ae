"""A phone's temperature and clocks, as far as it shows them without root."""

import re

from latency_tables.protocol.messages import Readings

SCRIPT = (
    "dumpsys battery; dumpsys thermalservice; "
    "grep . /sys/devices/system/cpu/cpu[0-9]*/cpufreq/scaling_cur_freq /dev/null"
)
DEFAULT_MAX_CELSIUS = 38.0


def read_state(output: str) -> Readings:
    """Every reading is optional."""
    state: Readings = {}
    if tenths := re.search(r"^\s*temperature: (-?\d+)", output, re.MULTILINE):
        state["battery_celsius"] = int(tenths[1]) / 10
    if level := re.search(r"^\s*level: (\d+)", output, re.MULTILINE):
        state["battery_percent"] = int(level[1])
    if status := re.search(r"Thermal Status: (\d+)", output):
        state["thermal_status"] = int(status[1])
    # The block of cached temperatures before this one can be stale.
    current = output.partition("Current temperatures from HAL")[2].partition("Current cooling")[0]
    if cpus := re.findall(r"mValue=(-?\d+(?:\.\d+)?), mType=0,", current):
        state["cpu_celsius"] = max(map(float, cpus))
    for core, khz in re.findall(r"cpu(\d+)/cpufreq/scaling_cur_freq:(\d+)", output)[:32]:
        state[f"cpu{core}_mhz"] = int(khz) // 1000
    return state


def too_hot(state: Readings, max_celsius: float) -> str | None:
    # Status 0 does not prove an unthrottled CPU, so the battery has a limit of its own.
    if float(state.get("battery_celsius", max_celsius)) > max_celsius:
        return (
            f"the phone's battery is at {state['battery_celsius']} °C, "
            f"over --max-temperature {max_celsius:g}"
        )
    if state.get("thermal_status"):
        return f"the phone is throttling (thermal status {state['thermal_status']})"
    return None
