from dataclasses import dataclass, replace

import pytest

from latency_tables.base.typed_json import from_json, to_json
from latency_tables.protocol.target import RuntimeAbilities, Target
from tests.support import simulated

TARGET = simulated.target(cores=(2, 3), details={"driver": "1", "tf32": False})


def test_a_new_field_at_its_default_changes_no_id():
    @dataclass(frozen=True, kw_only=True)
    class Later(Target):
        governor: str = "any"

    assert Later(**vars(TARGET)).id == TARGET.id != Later(**vars(TARGET), governor="fast").id


def test_every_setting_is_part_of_the_id_and_the_abilities_are_not():
    assert replace(TARGET, abilities=RuntimeAbilities()).id == TARGET.id
    changes = [{"threads": 2}, {"cores": None}, {"statistic": "mean"}, {"details": {}}, {}]
    assert len({replace(TARGET, **change).id for change in changes}) == len(changes)


def test_a_target_comes_back_from_json_as_it_was():
    back = from_json(Target, to_json(TARGET))
    assert (back, back.abilities, back.id) == (TARGET, TARGET.abilities, TARGET.id)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threads": "4"}, "target.threads is missing or malformed"),
        ({"threads": True}, "target.threads"),
        ({"precision": "fp8"}, "target.precision"),
        ({"abilities": {"times_kernels": 1}}, "target.abilities.times_kernels"),
        ({"hardware": "\x1b[2J"}, "single lines"),
        ({"batch": 0}, "a batch of 1 to 4096"),
    ],
)
def test_a_malformed_target_is_refused_by_its_field(change, message):
    with pytest.raises(ValueError, match=message):
        from_json(Target, to_json(TARGET) | change, "target")
