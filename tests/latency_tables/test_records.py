import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latency_tables import get_space
from latency_tables.errors import InputError
from latency_tables.exchange.records import read_records
from tests.support.random_spaces import space_descriptions

SPACE = get_space("ofa-mbv3-w1.2")
ARCHS = SPACE.sample(3, seed=0)
TEXTS = list(map(str, ARCHS))
MS = [12.5, 7.25, 1003.125]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "file"

    def read(text, space=SPACE):
        path.write_bytes(text.encode())
        return read_records(path, space)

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


def column(header, *cells, archs=TEXTS):
    return as_csv([["arch", header], *zip(archs, cells, strict=False)])


@pytest.mark.parametrize(
    ("ms", "headers"),
    [
        (2000, ["latency (s)", "seconds", "time_s", "Time in sec", "time/s", "s/img", "t_s_mean"]),
        (2, ["time/msec", "latencyMs", "ms/img", "galaxy_s10", "times", "latency_min", "mean"]),
        (2, ["latency @ 800 MHz (ms)", "Bob's latency", "latency (batch 1, ms)", "us east, ms"]),
        (0.002, ["latency_us", "Latency [µs]", "LATENCY [\u039cS]", "t (\u03bcs)", "avgUsec"]),
        (0.000002, ["latency.ns", "Nanoseconds"]),
        (2000, ["Zeit (Sek.)", "耗时\uff08秒\uff09", "tiempo [segundos]"]),
        (2, ["延迟(毫秒)", "latency (Pixel 4)", "latency (int8)", "seg_latency"]),
        (0.002, ["延迟(微秒)", "latency (\u33b2)", "latency (мкс)"]),
    ],
)
def test_the_headers_unit_is_the_unit_of_bare_numbers(read, ms, headers):
    for header in headers:
        assert read(column(header, 2)).milliseconds(header) == pytest.approx([ms]), header


@pytest.mark.parametrize(
    ("header", "unit", "message"),
    [
        ("latency (s)", "ms", "is in s, but --unit is ms"),
        ("FPS", None, "holds fps"),
        ("latency_cycles", "ms", "holds cycles"),
        ("speed (img/s)", None, "holds a rate"),
        ("inferences per second", "s", "holds a rate"),
        ("galaxy_s", None, "may be in s"),
        ("latency (min)", None, "may be in min"),
        ("지연 (마이크로초)", None, "may be in 마이크로초"),
        ("latency (1e-3 s)", None, "may be in s"),
        ("latency_ms (us)", None, "several units"),
        ("latency", "weeks", "unknown unit"),
    ],
)
def test_a_header_that_leaves_the_unit_in_doubt_is_refused(read, header, unit, message):
    with pytest.raises(InputError, match=message):
        read(column(header, 2)).milliseconds(header, unit)


def test_a_given_unit_settles_a_doubtful_header_or_agrees_with_a_clear_one(read):
    assert read(column("galaxy_s", 2)).milliseconds("galaxy_s", "ms").tolist() == [2]
    assert read(column("t (sec)", 2, "3 \u03bcs")).milliseconds("t (sec)", "S").tolist() == [
        2e3,
        3e-3,
    ]


def test_a_bare_number_among_seconds_is_not_taken_for_milliseconds(read):
    with pytest.raises(InputError, match="line 3: t has no unit"):
        read(column("t", "0.5 s", 0.6)).milliseconds("t")


BARE = [text.partition("@")[0] for text in TEXTS]


@pytest.mark.parametrize(
    "header",
    [
        *("Image Size", "img_size", "resolution (px)", "input_size", "res", "imgsz"),
        *("InputResolution", "Auflösung", "Résolution", "分辨率"),
    ],
)
def test_a_column_gives_the_resolution_under_any_usual_name(read, header):
    records = read(column(header, 160, "176 px", "1x3x192x192", archs=BARE))
    assert records.nets[:, -1].tolist() == [160, 176, 192]
    lists = {name: values for name, values in ARCHS[0].to_dict().items() if name != "r"}
    assert read(json.dumps([lists | {header: 160}])).nets[:, -1].tolist() == [160]


@pytest.mark.parametrize(
    "header", ["size", "train_res", "input shape", "Height", "meta.img_size", "HxW", "W x H"]
)
def test_a_column_that_may_be_the_resolution_is_refused_unless_the_arch_has_one(read, header):
    with pytest.raises(InputError, match="line 2: .* 160 in the column .* may be one"):
        read(column(header, 160, archs=BARE))
    assert SPACE.texts(read(column(header, 160)).nets) == TEXTS[:1]


@pytest.mark.parametrize("cell", ["", "160x128", "large"])
def test_an_unreadable_resolution_never_becomes_the_standard_one(read, cell):
    with pytest.raises(InputError, match="line 3: resolution"):
        read(column("img_size", 160, cell, archs=BARE))


@pytest.mark.parametrize("header", ["batch size", "size (MB)", "model_size", "image id"])
def test_other_sizes_are_not_resolutions(read, header):
    assert read(column(header, 32, archs=BARE)).nets[:, -1].tolist() == [224]


@pytest.mark.parametrize("cells", [(0.75, "75%"), (76, 0.75, 77), ("0,75", "5 %")])
def test_fractions_among_percentages_are_refused(read, cells):
    records = read(column("top1", *cells))
    with pytest.raises(InputError, match="looks like a fraction"):
        records.accuracies("top1")
    with pytest.raises(InputError, match="looks like a fraction"):
        records.numbers("top1", {"%": 1.0})


@pytest.mark.parametrize(
    ("cells", "scores"),
    [((0.75, 1), [0.75, 1]), (("75%", 76, "0.1%"), [75, 76, 0.1]), ((0.9, 1.2), [0.9, 1.2])],
)
def test_scores_on_one_scale_are_read_as_they_stand(read, cells, scores):
    assert read(column("top1", *cells)).accuracies("top1").tolist() == scores


@pytest.mark.parametrize("header", ["Top-1 Error (%)", "val_loss", "test err"])
def test_a_column_that_is_better_when_lower_is_no_accuracy(read, header):
    with pytest.raises(InputError, match="better when lower"):
        read(column(header, 25)).accuracies(header)


@pytest.mark.parametrize("header", ["neg_loss", "100 - error", "-loss", "lossless_top1"])
def test_a_negated_error_is_an_accuracy(read, header):
    assert read(column(header, 25)).accuracies(header).tolist() == [25]


@given(space_descriptions(), st.integers(0, 1000))
def test_whatever_latlab_prints_of_a_space_is_read_back(read, description, seed):
    space = get_space(description)
    archs = space.sample(3, seed)
    for text in (
        "\n".join(map(str, archs)),
        json.dumps([{"arch": str(arch)} for arch in archs]),
        as_csv([["arch", "ms"], *([arch, 1.5] for arch in archs)]),
    ):
        assert space.decode(read(text, space).nets) == archs
    winners_file = json.dumps(archs[0].to_dict())
    assert space.decode(read(winners_file, space).nets) == archs[:1]
