"""Records with named fields, as one kind of row: from tables, JSON, COPA's XML or a program."""

import ast
import collections
import csv
import itertools
import json
import re
import xml.etree.ElementTree as ElementTree
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading
from coins_jax.core.io.reading import Line, filled, read_as
from coins_jax.core.text.sentences import clean, ends_sentence

DELIMITERS = "\t,;|"
# Whether these column names are those of a table that the caller reads.
Known = Callable[[Collection[str]], bool]

_JSON = re.compile(r'\s*\{\s*("|\}|$)')
_XML = re.compile(r"\s*<(\?xml|!DOCTYPE|copa-corpus)")
# What data frames, R, databases and spreadsheets write into a cell that has no value.
_NO_VALUE = frozenset(["nan", "NaN", "NA", "<NA>", "#N/A", "NULL"])
_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|(\d+)|None|null|nan|NaN""")
_LOOKS_LISTED = re.compile(r"""\s*\[\s*(['"]|[\d,\s]*\]\s*$|(None|null|nan)\b)""")
# As JSON, Python or NumPy print a list.
_LIST = re.compile(rf"\s*\[\s*(?:(?>{_ITEM.pattern})[\s,]*)*+\]\s*")


def cell_text(value: Any) -> str:
    """Clean text, or nothing for an empty cell, NaN, a list or a dictionary."""
    text = clean(str(value)) if isinstance(value, str | int | float) else ""
    return "" if text in _NO_VALUE else text


class Row(NamedTuple):
    """Values by field name, reduced to lower-cased letters and digits: `Story ID` is `storyid`."""

    line: Line
    fields: dict[str, Any]

    @classmethod
    def of(cls, line: Line, record: Any) -> Self:
        if not isinstance(record, Mapping):
            raise UserError(f"{line.where}: not a JSON object; write one object a line")
        return cls(line, dict(zip(column_names(record), record.values(), strict=True)))

    @property
    def where(self) -> str:
        return self.line.where

    def raw(self, *names: str) -> Any:
        """The first of these fields that the row has."""
        return next((self.fields[name] for name in names if name in self.fields), None)

    def text(self, *names: str) -> str:
        return cell_text(self.raw(*names))

    def id(self, *names: str) -> str:
        """The first of these fields that is filled, as it was given."""
        values = (self.raw(name) for name in names)
        return next(filter(None, (v if isinstance(v, str) else cell_text(v) for v in values)), "")

    def required(self, *names: str) -> str:
        """As `text`, for a field that may be empty but must be there."""
        if self.fields.keys().isdisjoint(names):
            raise UserError(f'{self.where}: no "{names[0]}" among {[*self.fields]!s:.80}; add it')
        return self.text(*names)

    def items(self, *names: str) -> list[str] | None:
        """The texts of a field that is a list, or a printed one; None if it is neither."""
        value = self.raw(*names)
        if isinstance(value, str) and _LOOKS_LISTED.match(value):
            value = self._printed_list(value)
        if not isinstance(value, list):
            return None
        if any(isinstance(each, list | dict) for each in value):
            raise UserError(f"{self.where}: {names[0]} is a nested list; give a list of texts")
        return list(map(cell_text, value))

    def _printed_list(self, text: str) -> list[Any]:
        try:
            if not _LIST.fullmatch(text):
                raise ValueError(text)
            return [_unescaped(quoted) or number for quoted, number in _ITEM.findall(text)]
        except (ValueError, SyntaxError) as error:
            remedy = 'write it as ["a", "b"]'
            raise UserError(f"{self.where}: bad list {text!r:.40}; {remedy}") from error

    def numbered(self, *stems: str) -> list[str]:
        """The fields STEM1, STEM2, ... of the first stem that has any. They may start at 0."""
        for stem in stems:
            if found := numbered_columns(self.fields, stem):
                first = min(min(found), 1)
                if list(found) != list(range(first, first + len(found))):
                    names = ", ".join(found.values())
                    raise UserError(
                        f"{self.where}: has {names}; number them from 1, leaving none out"
                    )
                return list(map(self.text, found.values()))
        return []


def _unescaped(quoted: str) -> str:
    is_python = quoted.startswith("'") or "\\x" in quoted
    return quoted and (ast.literal_eval(quoted) if is_python else json.loads(quoted))


def numbered_columns(names: Iterable[str], stem: str) -> dict[int, str]:
    matches = (re.fullmatch(rf"{stem}([0-9]{{1,6}})", name) for name in names if stem in name)
    return dict(sorted((int(match[1]), match[0]) for match in matches if match))


class Header(NamedTuple):
    line: Line
    delimiter: str
    columns: tuple[str, ...]


def named_rows(head: Sequence[Line], lines: Iterable[Line], known: Known) -> Iterator[Row] | None:
    """The rows of a file that starts with `head`, or None if it has no `known` field names."""
    if is_json(head):
        return json_rows(lines)
    if head and _XML.match(head[0].text):
        read_as(head[0], "COPA's XML")
        return _from_xml(lines)
    header = find_header(head, known)
    return read_table(lines, header) if header else None


def read_named(file: Path, known: Known, columns: str) -> Iterator[Row]:
    """For files that have no layout but named `columns`."""
    rows = named_rows(*reading.peek(reading.read_lines(file)), known)
    if rows is None:
        raise UserError(f"{file}: no header; name a table with the columns {columns}")
    return rows


def is_json(head: Sequence[Line]) -> bool:
    # Also below a comment or a fence, so that the message is about that line.
    if found := any(_JSON.match(line.text) for line in head[:3]):
        read_as(head[0], "JSON lines")
    return found


def json_rows(lines: Iterable[Line]) -> Iterator[Row]:
    return (Row.of(line, reading.parse_json(line)) for line in filled(lines))


def is_one(items: Any) -> bool:
    """Whether a program passed in one item, and not many."""
    is_record = hasattr(items, "keys") and not hasattr(items, "iterrows")
    return is_record or isinstance(items, str | bytes) or not isinstance(items, Iterable)


def from_program(items: Any) -> Iterator[tuple[Line, Any]]:
    """One item, many, or a data frame's rows, each as if it had been read from a line of JSON."""
    many = items.to_dict("records") if hasattr(items, "iterrows") else items
    for number, item in enumerate([items] if is_one(items) else many, start=1):
        line = Line(Path("item"), number, "")
        try:
            text = reading.to_json(item)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{line.where}: cannot be read; give plain texts and lists") from error
        yield line, reading.parse_json(line._replace(text=text))


def _from_xml(lines: Iterable[Line]) -> Iterator[Row]:
    parser: ElementTree.XMLPullParser = ElementTree.XMLPullParser(["start", "end"])
    try:
        for line in filled(lines):
            parser.feed(line.text.strip() + "\n")
            events: Iterator[Any] = parser.read_events()
            for event, item in events:
                if item.tag == "item" and event == "start":
                    start = line
                elif item.tag == "item":
                    texts = {child.tag: "".join(child.itertext()) for child in item}
                    yield Row.of(start, item.attrib | {"premise": texts.pop("p", "")} | texts)
                    item.clear()
        parser.close()
    except ElementTree.ParseError as error:
        reason = str(error).partition(":")[0]
        raise UserError(f"{line.where}: bad XML ({reason}); mend it or fetch it again") from error


def split_cells(text: str, delimiter: str) -> list[str]:
    """The cells of one line, leniently: for telling layouts apart, not for reading them."""
    try:
        return trimmed(next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:
        return [text]


def find_header(head: Iterable[Line], known: Known) -> Header | None:
    """The first line whose column names are `known`, under whichever delimiter makes them so."""
    unlike_prose = (line for line in head if not ends_sentence(line.text))
    commonest_first = (
        (line, delimiter)
        for line in unlike_prose
        for delimiter in sorted(DELIMITERS, key=line.text.count, reverse=True)
    )
    for line, delimiter in commonest_first:
        columns = column_names(split_cells(line.text, delimiter))
        if known(columns):
            for name, count in collections.Counter(columns).items():
                if name and count > 1:
                    raise UserError(f"{line.where}: {count} columns are named {name}; rename one")
            return Header(line, delimiter, columns)
    return None


def read_cells(lines: Iterable[Line], delimiter: str) -> Iterator[tuple[Line, list[str]]]:
    """The cells of every row that is not empty, with the line on which the row starts.

    Arrow's CSV reader cannot serve here: it tells no line numbers, and takes no short rows.
    """
    pending: list[Line] = []

    def texts() -> Iterator[str]:
        for line in lines:
            pending.append(line)
            yield line.text.rstrip(" ") + "\n"  # csv refuses a space after a closing quote.

    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if any(cell.strip() for cell in cells):
                yield pending[0], cells
            pending.clear()
    except csv.Error as error:
        if "field limit" in str(error) and len(pending) == 1:
            most = f"{csv.field_size_limit():,} characters"
            raise UserError(f"{pending[0].where}: a cell of over {most}; shorten it") from error
        raise UserError(
            f"{pending[0].where}: a cell that opens with a quotation mark does not close with one; "
            'wrap the whole cell in " and double each " inside it'
        ) from error


def read_table(lines: Iterable[Line], header: Header) -> Iterator[Row]:
    """The rows below `header`. Titles above it and repeats of it are left out."""
    width, names = len(header.columns), ", ".join(filter(None, header.columns))
    read_as(
        header.line,
        f"a table of {names} between {header.delimiter!r}, from line {header.line.number}",
    )
    lines = iter(lines)
    for title in itertools.takewhile(lambda line: line != header.line, lines):
        if sum(map(bool, split_cells(title.text, header.delimiter))) >= max(width, 3):
            raise UserError(f"{title.where}: a full row above the header; move it below")
    for line, cells in read_cells(lines, header.delimiter):
        if len(cells := trimmed(cells)) > width:
            raise UserError(
                f"{line.where}: {len(cells)} cells, but the header has {width}; put quotation "
                f"marks around cells that contain {header.delimiter!r}"
            )
        if line.text.lstrip("\ufeff") != header.line.text:
            yield Row(
                line,
                dict(itertools.zip_longest(header.columns, map(str.strip, cells), fillvalue="")),
            )


def unquoted_rows(lines: Iterable[Line], header: Header) -> Iterator[Row]:
    """For published tables in which a quotation mark is an ordinary character."""
    for line in filled(line for line in lines if line.number > header.line.number):
        yield Row(line, dict(zip(header.columns, line.text.split("\t"), strict=False)))


def column_names(cells: Iterable[str]) -> tuple[str, ...]:
    return tuple("".join(filter(str.isalnum, cell.lower())) for cell in cells)


def mostly(facts: Iterable[bool]) -> bool:
    return sum(1 if fact else -1 for fact in facts) > 0


def trimmed(cells: list[str]) -> list[str]:
    """`cells` without the empty ones at the end."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
