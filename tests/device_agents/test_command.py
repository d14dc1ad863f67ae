import shlex

import pytest

from device_agents.runtimes.command import split_command
from tests.device_agents.items import BLOCK, python_command


def test_a_pattern_picks_times_out_of_any_output(measurer):
    device = measurer(pattern=r"took (\S+) (us)", **python_command("print('run 7 took 2500 us')"))
    assert device.measure(BLOCK).visit.samples_ms == [2.5]


def test_a_changed_setting_or_program_is_a_new_target(measurer):
    first = python_command("print(1)")
    variants = [first, python_command("print(2)"), first | {"batch": 2}, first]
    ids = [measurer(**settings).start().id for settings in variants]
    assert len(set(ids)) == 3 and ids[0] == ids[3]


@pytest.mark.parametrize(("model_format", "expected"), [("onnx", False), ("tflite", True)])
def test_it_declares_that_it_times_kernels_only_where_it_can(measurer, model_format, expected):
    target = measurer(model_format=model_format, **python_command("print(1)")).start()
    assert target.abilities.times_kernels is expected


def test_a_windows_command_keeps_its_backslashes():
    words = split_command(r'C:\tools\time.exe "D:\my nets\x" {model}', "win32")
    assert words == [r"C:\tools\time.exe", r"D:\my nets\x", "{model}"]


def test_any_other_command_is_split_as_a_shell_would():
    command = r"./time\ it.sh --tag '#1' #2 {model}"
    assert split_command(command, "linux") == shlex.split(command)
