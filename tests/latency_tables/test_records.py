import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latency_tables import get_space
from latency_tables.errors import InputError
from latency_tables.exchange.records import read_records

SPACE = get_space("ofa-mbv3-w1.2")
ARCHS = SPACE.sample(3, seed=0)
TEXTS = list(map(str, ARCHS))
MS = [12.5, 7.25, 1003.125]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "file"

    def read(text):
        path.write_bytes(text.encode())
        return read_records(path, SPACE)

    return read


def as_csv(rows, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(TEXTS),
        "My nets\n\narch\n" + "\r\n\r\n".join(TEXTS) + "\n# the end\n",
        as_csv([[text] for text in TEXTS]),
        as_csv(enumerate(TEXTS)),
        as_csv([["Arch", "R"], *(text.split("@") for text in TEXTS)]),
        "\n".join(str(arch.to_dict() | {"wid": None}) for arch in ARCHS),
        "\n".join(json.dumps({"id": 1, "subnet": arch.to_dict()}) for arch in ARCHS),
        json.dumps(TEXTS),
        json.dumps({"archs": [arch.to_dict() for arch in ARCHS]}, indent=2),
    ],
)
def test_a_list_of_archs_is_read_in_any_form(read, text):
    assert SPACE.texts(read(text).nets) == TEXTS


@given(
    separator=st.sampled_from(",;\t|"),
    form=st.sampled_from(["text", "dict", "columns"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    top=st.sampled_from(["", "\ufeff", "Measured in March, by night\n\n", "sep=;\n"]),
    comma=st.booleans(),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(
    read, separator, form, case, top, comma, ending
):
    names = ["d", "ks", "e", "r"] if form == "columns" else ["arch"]
    rows = [list(map(case, [*names, "latency ms"]))]
    for arch, ms in zip(ARCHS, MS, strict=True):
        cells = {"text": [arch], "dict": [arch.to_dict()]}.get(form)
        cells = cells or [" ".join(map(str, values)) for values in arch.to_dict().values()]
        rows.append([*cells, str(ms).replace(".", "," if comma else ".")])
    records = read(top + as_csv([*rows, [""] * len(rows[0])], separator).replace("\n", ending))
    assert SPACE.texts(records.nets) == TEXTS
    assert records.milliseconds("Latency ms").tolist() == MS


def test_units_are_converted(read):
    records = read(
        json.dumps([{"arch": TEXTS[0], "w1.2": {"t": t}} for t in (0.5, "20 ms", "1,000.5 us")])
    )
    assert records.milliseconds("t", "s").tolist() == [500, 20, 1.0005]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (as_csv([["arch", "ms"], [TEXTS[0], 1], [TEXTS[1], "n/a"]]), "line 3: ms is 'n/a'"),
        (as_csv([["arch", "ms"], [TEXTS[0], ""]]), "line 2: ms is ''"),
        (as_csv([["arch", "ms"], [TEXTS[0], "nan"]]), "line 2: ms is 'nan'"),
        (as_csv([["arch", "ms"], [TEXTS[0], 0]]), "line 2: .* must be positive"),
        (as_csv([["arch", "ms"], [TEXTS[0], "1,234"]]), "line 2: .* thousands or decimals"),
        (as_csv([["arch", "ms"], ["what", 1], [TEXTS[0], 1]]), "line 2: 'what' is not an arch"),
        (as_csv([["arch", "time"], [TEXTS[0], 1]]), "no column 'ms'; it has arch, time"),
        (as_csv([["arch", "ms", "ms"], [TEXTS[0], 1, 2]]), "several columns"),
        (as_csv([["arch", "r", "ms"], [TEXTS[0], 96, 2]]), "line 2: .* two resolutions"),
        (f"arch,ms\n{TEXTS[0]},1\n", "line 2 has .* put quotes"),
        (f"{TEXTS[0]}\n\n9{TEXTS[1][1:]}", r"line 3: d\[0\] is '9'"),
        (f"#DIV/0!{TEXTS[0][1:]}\n{TEXTS[1]}", "line 1: .*#DIV/0!"),
        (json.dumps(TEXTS)[:-5], "not valid JSON"),
        ('[{"a":' * 5000, "nested too deeply"),
        ("", "no arch"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text).milliseconds("ms")


@given(st.text('arch,;"{}[]:\n\0 237', max_size=60))
def test_arbitrary_text_is_refused_cleanly(read, text):
    with pytest.raises(InputError):
        read(text)


@pytest.mark.parametrize("separator", [";", "\t", '","'])
def test_a_list_that_a_spreadsheet_split_at_its_commas_is_joined_again(space, tmp_path, separator):
    archs = list(map(str, space.sample(3, seed=0)))
    edge = separator[0] if len(separator) > 1 else ""
    lines = (edge + arch.replace(",", separator) + edge for arch in archs)
    (tmp_path / "a.csv").write_text("\n".join(lines))
    assert space.texts(read_records(tmp_path / "a.csv", space).nets) == archs
