import csv
import io
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading, tables

ROWS = [("Ann", "a, b"), ("Bo", "c")]


def numbered(text):
    lines = text.split("\n")
    return [reading.Line(reading.Path("t.csv"), n, line) for n, line in enumerate(lines, start=1)]


def rows_of(lines):
    head, lines = reading.peek(lines)
    header = tables.find_header(head, lambda names: {"firstname", "note"} <= set(names))
    return (
        (row.fields["firstname"], row.fields["note"]) for row in tables.read_table(lines, header)
    )


@pytest.mark.parametrize(
    "text",
    [
        'first_name,note\nAnn,"a, b"\nBo,c',
        "\ufeffFirst Name;NOTE\r\nAnn;a, b\r\nBo;c\r\n",
        "note\tage\tfirstName\ra, b\t3\tAnn\rc\t4\tBo\r",
        "Guests||\n\nfirst-name | note|\nAnn| a, b|\n||\n\nBo| c|\n",
        'first_name,note\nAnn, "a, b" \n\ufefffirst_name,note\nBo,c\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "t").write_bytes(text.encode())
    assert list(rows_of(reading.read_lines(reading.Path(tmp_path / "t")))) == ROWS


@given(
    st.lists(st.tuples(*[st.text('ab,;|\t"\né').map("x{}x".format)] * 2), max_size=5),
    st.sampled_from(tables.DELIMITERS),
)
def test_what_a_csv_writer_writes_is_read_back(rows, delimiter):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([("firstname", "note"), *rows])
    assert list(rows_of(numbered(text.getvalue()))) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('firstname,note\nAnn,"a\nb"\nBo,c,d', "t.csv:4: 3 cells"),
        ("firstname,note\nAnn,a, b", "t.csv:2: 3 cells"),
        ('firstname,note\nAnn,"a\nBo,c', "t.csv:2: a cell that opens with a quotation mark"),
        ("firstname,note,Note\nAnn,a,b", "t.csv:1: 2 columns are named note"),
        ("Ann,a,3\nfirstname,note,age\nBo,c,4", "t.csv:1: a full row above the header"),
    ],
)
def test_a_broken_table_is_refused_at_its_line(text, message):
    with pytest.raises(UserError, match=message):
        list(rows_of(numbered(text)))


def test_a_table_is_streamed():
    header, row = numbered("firstname,note\nBo,c")
    assert next(rows_of(itertools.chain([header], itertools.repeat(row)))) == ("Bo", "c")


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_other_encodings_are_refused(tmp_path, encoding, line):
    (tmp_path / "t").write_text("tea\ncafé\n", encoding=encoding)
    with pytest.raises(UserError, match=f"t:{line}: .*save the file as UTF-8"):
        list(reading.read_lines(reading.Path(tmp_path / "t")))


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é\n\nb".encode())))
    (file,) = reading.data_files("-")
    assert [line.text for line in reading.read_lines(file)] == ["é", "", "b"]


def test_a_folder_gives_its_data_files_in_order(tmp_path, caplog):
    for name in ("b.csv", "a.txt", ".DS_Store", "README.md", "LICENSE", "licence.txt"):
        (tmp_path / name).touch()
    (tmp_path / "older").mkdir()
    assert [file.name for file in reading.data_files(str(tmp_path))] == ["a.txt", "b.csv"]
    assert "not read: older" in caplog.text


def test_missing_data_is_refused(tmp_path):
    for path, message in [
        (tmp_path, "no data files"),
        (tmp_path / "x", "no such"),
        ("", "no such"),
    ]:
        with pytest.raises(UserError, match=message):
            reading.data_files(str(path))
