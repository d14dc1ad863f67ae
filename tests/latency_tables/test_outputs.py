import os
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace

import pytest
from matplotlib.figure import Figure

from latency_tables import load_table, save_table
from latency_tables.base.outputs import FileKind, require_replaceable, write_file
from latency_tables.errors import InputError
from latency_tables.exchange.pictures import save_picture
from latency_tables.exchange.spreadsheet import EXPORTED_CSV, csv_bytes
from latency_tables.tables.heading import Source

NOTE = FileKind("a note", lambda path: path.read_bytes().startswith(b"ours"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "note"


def test_our_own_output_is_replaced_and_keeps_its_mode(path):
    write_file(path, b"ours 1", NOTE)
    path.chmod(0o600)
    write_file(path, b"ours 2", NOTE)
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"ours 2", 0o600)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [(b"theirs", 0o644, "is not a note that latlab wrote"), (b"ours", 0o444, "read-only")],
)
def test_another_file_or_a_read_only_one_is_replaced_only_by_force(path, content, mode, message):
    path.write_bytes(content)
    path.chmod(mode)
    with pytest.raises(InputError, match=message):
        write_file(path, b"new", NOTE)
    assert path.read_bytes() == content
    write_file(path, b"new", NOTE, force=True)
    assert path.read_bytes() == b"new"


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_never_replaced_under_any_name(path, link):
    path.write_bytes(b"ours")
    link(path, path.with_name("alias"))
    with pytest.raises(InputError, match="would overwrite the input"):
        require_replaceable(path.with_name("alias"), NOTE, force=True, inputs=[path])


def test_a_database_is_never_replaced(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE visits (ms)")
    for part in (path, path.with_name("note-wal")):
        with pytest.raises(InputError, match="is a database"):
            write_file(part, b"new", NOTE, force=True)


def test_an_exported_csv_is_no_longer_ours_once_it_has_notes(path, table):
    for content in (csv_bytes(table), csv_bytes(table) + b"my notes\r\n"):
        write_file(path, content, EXPORTED_CSV)
    with pytest.raises(InputError, match="not an exported table"):
        write_file(path, csv_bytes(table), EXPORTED_CSV)


def test_a_fit_does_not_replace_a_measured_table(path, table):
    save_table(table, path)
    save_table(table, path)
    fitted = table.with_heading(replace(table.heading, source=Source(kind="fit")))
    with pytest.raises(InputError, match="not a fitted block table"):
        save_table(fitted, path)
    assert load_table(path).source.kind == "build"


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf", "jpg"])
def test_only_our_own_picture_is_drawn_over(tmp_path, suffix):
    ours, theirs, figure = (
        tmp_path / f"ours.{suffix}",
        tmp_path / f"theirs.{suffix}",
        Figure((1, 1)),
    )
    save_picture(figure, ours)
    save_picture(figure, ours)
    figure.savefig(theirs)
    with pytest.raises(InputError, match="not a picture that latlab wrote"):
        save_picture(figure, theirs)
