"""A phone's cores, temperature and clocks, as far as it shows them without root."""

import re

from latency_tables.protocol.target import Scalar

STATE_SCRIPT = (
    "dumpsys battery; dumpsys thermalservice; "
    "grep . /sys/devices/system/cpu/cpu[0-9]*/cpufreq/scaling_cur_freq /dev/null"
)
CORES_SCRIPT = "cat /sys/devices/system/cpu/present"

_MOST_CLOCKS = 32  # A visit has room for only so many readings.


def read_cores(output: str) -> list[int]:
    """Returns the cores in the output of `CORES_SCRIPT`, such as `0-3,6`, or none if it failed."""
    if not re.fullmatch(r"[\d,-]+", output.strip()):
        return []
    spans = re.findall(r"(\d+)(?:-(\d+))?", output)
    return [core for first, last in spans for core in range(int(first), int(last or first) + 1)]


def read_state(output: str) -> dict[str, Scalar]:
    """Returns the readings in the output of `STATE_SCRIPT`. A phone may show any or none."""
    state: dict[str, Scalar] = {}
    tenths_of_a_degree = re.search(r"^\s*temperature: (-?\d+)", output, re.MULTILINE)
    if tenths_of_a_degree:
        state["battery_celsius"] = int(tenths_of_a_degree[1]) / 10
    level = re.search(r"^\s*level: (\d+)", output, re.MULTILINE)
    if level:
        state["battery_percent"] = int(level[1])
    status = re.search(r"Thermal Status: (\d+)", output)
    if status:
        state["thermal_status"] = int(status[1])
    # The block of cached temperatures before this one can be stale. Type 0 is a CPU's sensor.
    current = output.partition("Current temperatures from HAL")[2].partition("Current cooling")[0]
    cpu_temperatures = re.findall(r"mValue=(-?\d+(?:\.\d+)?), mType=0,", current)
    if cpu_temperatures:
        state["cpu_celsius"] = max(map(float, cpu_temperatures))
    for core, khz in re.findall(r"cpu(\d+)/cpufreq/scaling_cur_freq:(\d+)", output)[:_MOST_CLOCKS]:
        state[f"cpu{core}_mhz"] = int(khz) // 1000
    return state


def why_too_hot(state: dict[str, Scalar], max_celsius: float) -> str | None:
    """Returns why a phone in this state must cool down first, or None if it need not."""
    # Status 0 does not prove an unthrottled CPU, so the battery has a limit of its own.
    if float(state.get("battery_celsius", max_celsius)) > max_celsius:
        return (
            f"the phone's battery is at {state['battery_celsius']} °C, "
            f"over --max-temperature {max_celsius:g}"
        )
    if state.get("thermal_status"):
        return f"the phone is throttling (thermal status {state['thermal_status']})"
    return None
