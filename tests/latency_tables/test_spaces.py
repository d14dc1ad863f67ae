import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latency_tables import LatlabError, get_space
from latency_tables.errors import InputError
from latency_tables.exchange.records import read_records
from latency_tables.spaces.builtin_spaces import space_names
from latency_tables.spaces.counting import count_many
from latency_tables.spaces.layout import EMPTY, lay_out
from latency_tables.spaces.variants import changed
from tests.support.random_spaces import space_descriptions

PFNAS_80 = (
    "2,3,3,3,3:3,3,0,0,3,5,3,0,3,3,5,0,3,3,5,0,5,5,7,0:3,3,0,0,4,3,3,0,4,4,4,0,4,6,6,0,6,6,3,0"
)


@pytest.mark.parametrize(
    ("name", "smallest", "largest"),
    [
        ("ofa-mbv3-w1.0", (3_410_792, 121_278_672), (7_664_760, 566_170_656)),
        ("ofa-mbv3-w1.2", (4_602_456, 193_078_200), (10_701_632, 843_101_040)),
    ],
)
def test_the_ends_of_a_space_have_the_published_counts(name, smallest, largest):
    space = get_space(name).at([224])
    assert (space.smallest().counts[:2], space.largest().counts[:2]) == (smallest, largest)


def test_counts_equal_every_row_that_dynast_published(data):
    space = get_space("ofa-mbv3-w1.0")
    for path in (data / "dynast").glob("*.csv"):
        records = read_records(path, space)
        published = [[int(row["model parameters"]), int(row["macs"])] for _, row in records.rows]
        assert count_many(space, records.nets)[:, :2].tolist() == published


def test_pfnas_phone_nets_have_the_papers_parameters(data, space):
    with (data / "published/pfnas.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["params_M_paper"]]
    assert len(rows) == 5
    for row in rows:
        assert round(space.parse(row["arch"]).counts.params / 1e6, 1) == float(
            row["params_M_paper"]
        )


def test_every_spelling_gives_the_same_arch(space):
    arch = space.parse(PFNAS_80)
    full = arch.to_dict()
    used = [at for at in range(20) if at % 4 < full["d"][at // 4]]
    junk = full | {"ks": [k if at in used else 7 for at, k in enumerate(full["ks"])]}
    spellings = [
        f"{PFNAS_80}@224",
        f" {PFNAS_80.replace(',', ', ')} ",
        junk | {"wid": None},
        {k: v for k, v in junk.items() if k != "r"} | {"image_size": 224},
        str(junk | {"wid": None}),
        json.dumps(full),
        full | {field: [full[field][at] for at in used] for field in ("ks", "e")},
        {key: " ".join(map(str, values)) for key, values in full.items()},
        {key: np.array(values) for key, values in full.items()},
    ]
    assert {space.parse(spelling) for spelling in spellings} == {arch}
    assert {space.parse(spelling).id for spelling in spellings} == {arch.id}
    assert set(space.texts(space.encode(spellings))) == {f"{PFNAS_80}@224"}


@given(st.sampled_from(space_names()), st.integers(0, 2**32))
def test_text_dict_and_codes_all_come_back_the_same(name, seed):
    space = get_space(name)
    archs = space.sample(3, seed)
    assert [space.parse(str(arch)) for arch in archs] == archs
    assert space.decode(space.encode([arch.to_dict() for arch in archs])) == archs


@given(st.data())
def test_a_damaged_arch_is_read_or_refused_alike_by_every_route(table, data):
    at, junk = (
        data.draw(st.integers(0, len(PFNAS_80))),
        data.draw(st.text("0123457,:@ {-", max_size=3)),
    )
    text = PFNAS_80[:at] + junk + PFNAS_80[at + data.draw(st.integers(0, 2)) :]
    answers = []
    for route in (
        table,
        lambda a: table.predict_many([a])[0],
        lambda a: table(table.space.parse(a)),
    ):
        try:
            answers.append(round(route(text), 9))
        except InputError:
            answers.append(None)
    assert len(set(answers)) == 1


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        (PFNAS_80.replace("2,3", "5,3", 1), r"d\[0\] is '5'; .* offers 2, 3, 4"),
        (PFNAS_80.replace(":3,3", ":9,3", 1), r"ks\[0\] is '9'; .* offers 3, 5, 7"),
        (PFNAS_80.replace(":3,3", ":0,3", 1), r"ks\[0\] is '0'"),
        (PFNAS_80 + "@big", "resolution 'big'"),
        ({"d": [2] * 5}, "has the keys d, ks, e, r"),
        (None, "text or a dict"),
    ],
)
def test_a_bad_arch_is_refused_by_name(space, arch, message):
    with pytest.raises(InputError, match=message):
        space.parse(arch)


def test_an_unknown_space_lists_those_that_exist():
    with pytest.raises(LatlabError, match=r"'mbv9'.*ofa-mbv3-w1\.2"):
        get_space("mbv9")


@pytest.mark.parametrize("name", space_names())
def test_counting_many_agrees_with_counting_one(name):
    space = get_space(name)
    space = space.at(space.resolutions[:1])
    nets = space.sample_encoded(60, 0)
    assert count_many(space, nets).tolist() == [list(a.counts) for a in space.decode(nets)]


def answer(read, arch):
    try:
        return read(arch)
    except InputError:
        return None


def test_an_unknown_value_is_refused_even_where_there_is_only_one_option():
    space = get_space("cnas-resnet")
    for read in (space.parse, lambda arch: space.encode([arch])):
        with pytest.raises(InputError, match=r"ks\[0\] is '7'; cnas-resnet offers 3"):
            read("6,6,5:7,7,7:6,6,6@41")


@given(space_descriptions(), st.data())
def test_every_way_to_read_an_arch_agrees_whether_it_is_valid_or_not(description, data):
    space = get_space(description)
    lists = space.sample(1, data.draw(st.integers(0, 1000)))[0].to_dict()
    entries = lists[data.draw(st.sampled_from(list(lists)))]
    if data.draw(st.booleans()):
        wrong = data.draw(st.sampled_from([0, 1, 3, 7, 0.5, "x", "relu"]))
        entries[data.draw(st.integers(0, len(entries) - 1))] = wrong
    *fields, pixels = (",".join(map(str, values)) for values in lists.values())
    text = f"{':'.join(fields)}@{pixels}"

    expected = answer(space.parse, lists)
    for spelling in (lists, text, text.replace(",", " ").upper() + " ", json.dumps(lists)):
        assert answer(space.parse, spelling) == expected
        assert answer(lambda arch: space.decode(space.encode([arch]))[0], spelling) == expected


@given(space_descriptions())
def test_a_layout_gives_each_arch_the_blocks_that_it_is_built_of(description):
    space = get_space(description)
    nets = space.sample_encoded(5, 0)
    for layout in (lay_out(space), lay_out(space, share_rows=False)):
        keys = layout.keys
        for arch, rows in zip(space.decode(nets), layout.rows_of(nets), strict=True):
            blocks = arch.network().blocks
            assert [keys[row] for row in rows if row != EMPTY] == [block.key for block in blocks]


def test_rules_come_to_the_same_whether_given_together_or_in_turn():
    together = get_space("cnas-tinyml+relu=gelu+hswish=relu6")
    assert changed(get_space("cnas-tinyml+relu=gelu"), ["hswish=relu6"]) == together
