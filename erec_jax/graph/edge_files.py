"""Edge lists, CausalNet, the Cause Effect Graph and PGR, read in blocks as Arrow arrays."""

import collections
import contextlib
import itertools
import logging
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from jaxtyping import Bool, Float, Int

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading, tables
from coins_jax.core.io.reading import Line
from coins_jax.core.io.tables import is_json, mostly
from coins_jax.core.progress import progress
from erec_jax.graph.edges import Graph, from_edges

logger = logging.getLogger(__name__)

BLOCK = 2**23
ARROW = "->"
NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?$"
# Names are stored at one width.
LONGEST_NAME = 500
_ROLES = (
    ("cause", "source", "src", "from", "head", "node1", "subject"),
    ("effect", "target", "dst", "to", "tail", "node2", "object"),
    ("count", "weight", "frequency", "freq"),
)
# In place of a delimiter.
_JSON = "json"
_COMMENT = re.compile(r"[#%]( |$)")
# As networkx ends a line: `{}` or `{'weight': 2.5}`.
_ATTRIBUTES = re.compile(
    r"""(?<=\S)([ \t,])\{(?:.*['"]weight['"]: ([^,}]+))?(?:[,'"].*)?\}$""", re.M
)
# Columns that only number the rows.
_INDEX = ("", "unnamed0", "index", "id")
# The lines of a block that hold edges, from 0.
Rows = Int[np.ndarray, " rows"]


class Layout(NamedTuple):
    first_line: int
    # A space stands for any run of white space.
    delimiter: str
    is_quoted: bool
    cells: int
    # Of the cause, the effect and, if there is one, the weight. In the Cause Effect Graph the
    # first two are the same: `cause->effect`.
    columns: tuple[int, ...]

    @property
    def description(self) -> str:
        roles = (f"{r[0]} in column {at + 1}" for r, at in zip(_ROLES, self.columns, strict=False))
        return f"edges between {self.delimiter!r} from line {self.first_line}: {', '.join(roles)}"


class Edges(NamedTuple):
    """A block's edges, by places in its own list of names."""

    names: pa.Array
    ends: Int[np.ndarray, "2 edges"]
    weights: Float[np.ndarray, " edges"]
    ambiguous: int


def read_graph(path: str, vocabulary: str = "") -> Graph:
    """The graph of a file or folder. With a `vocabulary` of `id token` lines, nodes are ids."""
    names, ends, weights = read_edges(path, vocabulary)
    return from_edges(names, ends[0], ends[1], weights)


def read_edges(
    path: str, vocabulary: str = ""
) -> tuple[list[str], Int[np.ndarray, "2 edges"], Float[np.ndarray, " edges"]]:
    """The sorted names, and each row's ends, as places among those, and weight."""
    blocks = [edges for file in reading.data_files(path) for edges in _read_file(file)]
    if not sum(len(block.weights) for block in blocks):
        raise UserError(f"{path}: holds no edges; give lines of cause TAB effect TAB count")
    if ambiguous := sum(block.ambiguous for block in blocks):
        logger.warning("%s: left out %d row(s) with more than one %s", path, ambiguous, ARROW)
    local_names = pa.concat_arrays([block.names for block in blocks])
    if vocabulary:
        local_names = _tokens(local_names, vocabulary, path)
    names = local_names.unique().sort()
    numbers = pc.index_in(local_names, names).to_numpy()

    count = sum(len(block.weights) for block in blocks)
    ends, weights = np.empty((2, count), np.int32), np.empty(count)
    # Each block is freed as it is copied, so the edges are never in memory twice.
    while blocks:
        block = blocks.pop()
        numbers, own = np.split(numbers, [len(numbers) - len(block.names)])
        span = slice(count - len(block.weights), count)
        for side in range(2):
            own.take(block.ends[side], out=ends[side, span], mode="clip")
        weights[span], count = block.weights, span.start
    return names.to_pylist(), ends, weights


def _tokens(ids: pa.Array, vocabulary: str, path: str) -> pa.Array:
    tokens: dict[str, str] = {}
    for file in reading.data_files(vocabulary):
        for line in reading.filled(reading.read_lines(file)):
            name, *token = line.text.strip().split(maxsplit=1)
            if not token or tokens.setdefault(name, token[0]) != token[0]:
                raise UserError(f"{line.where}: write each id once, then a space and its token")
    places = pc.index_in(ids, pa.array(list(tokens), pa.string()))
    if places.null_count:
        unknown = ids.filter(places.is_null())[0].as_py()
        raise UserError(
            f"{vocabulary}: lacks the node {unknown!r} of {path}; add `id token` for it"
        )
    return pa.array(list(tokens.values()), pa.string()).take(places)


def _read_file(path: reading.Path) -> Iterator[Edges]:
    blocks = progress(path.name, None, "block", items=reading.read_blocks(path, BLOCK))
    layout = None
    # Arrow lets go of the GIL. Few blocks wait, so that a file is never in memory whole.
    with ThreadPoolExecutor(workers := min(8, pa.cpu_count())) as threads:
        pending: collections.deque[Future[Edges]] = collections.deque()
        for block in blocks:
            if layout is None:
                start = block._replace(text="\n".join(block.text.split("\n", 1000)[:1000]))
                layout = _layout(reading.peek(reading.lines_of(_plain_weights(start)))[0])
                if layout and layout.delimiter != _JSON:
                    reading.read_as(block, layout.description)
            if layout:
                skipped = max(0, layout.first_line - block.number)
                text = "".join(block.text.split("\n", skipped)[skipped:])
                pending.append(
                    threads.submit(_parse, Line(path, block.number + skipped, text), layout)
                )
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _layout(head: list[Line]) -> Layout | None:
    head = [line for line in head if line.text.strip(tables.DELIMITERS + " ")]
    head = list(itertools.dropwhile(lambda line: _COMMENT.match(line.text), head))
    if not head:
        return None
    if is_json(head):
        return Layout(head[0].number, _JSON, False, 3, (0, 1, 2))
    delimiter = next((d for d in tables.DELIMITERS if mostly(d in line.text for line in head)), " ")
    is_quoted = delimiter not in "\t " or all(
        line.text.startswith('"') and line.text.count('"') >= 4 for line in head
    )
    rows = [tables.trimmed(_cells(line.text, delimiter, is_quoted)) for line in head]

    for line, row in zip(head, rows, strict=True):
        if columns := _named_columns(line, row, rows[-1]) or _unknown_header(row, rows):
            return Layout(line.number + 1, delimiter, is_quoted, len(row), columns)
        # Only titles may stand above a header, and this is as full as an edge.
        if sum(map(bool, row)) == sum(map(bool, rows[-1])):
            break
    if mostly(ARROW in row[0] and any(map(_is_number, row[1:2])) for row in rows if row):
        return Layout(head[0].number, delimiter, False, len(rows[0]), (0, 0, 1))
    if len(rows[0]) not in (2, 3):
        raise UserError(
            f"{head[0].where}: {len(rows[0])} cell(s); give a cause, an effect and perhaps a "
            "count, or name those columns in a header"
        )
    return Layout(head[0].number, delimiter, is_quoted, len(rows[0]), tuple(range(len(rows[0]))))


def _is_number(cell: str) -> bool:
    return bool(re.match(NUMBER, cell.strip()))


def _named_columns(line: Line, row: list[str], edge: list[str]) -> tuple[int, ...]:
    """The columns that `row` names, if it is the header above `edge`."""
    names = tables.column_names(row)
    found = [next((names.index(name) for name in role if name in names), None) for role in _ROLES]
    columns = tuple(column for column in found if column is not None)
    # "cause effect 12" is an edge.
    if len(columns) < 2 or any(map(_is_number, row)):
        return ()
    if None in found[:2]:
        raise UserError(f"{line.where}: this header lacks an end; name columns cause and effect")
    others = (
        c
        for c, name in zip(edge, names, strict=False)
        if name not in _INDEX + _ROLES[0] + _ROLES[1]
    )
    if found[2] is None and any(map(_is_number, others)):
        raise UserError(
            f"{line.where}: has a column of numbers but none named count; name the weights count, "
            "or leave that column out"
        )
    return columns


def _unknown_header(row: list[str], rows: list[list[str]]) -> tuple[int, ...]:
    """The columns in their order, if `row` is unlike the edges below it as only a header is."""
    below, names = rows[rows.index(row) + 1 :], tables.column_names(row)
    columns = tuple(at for at, name in enumerate(names) if at or name not in _INDEX[:2])
    if not below or len(row) != len(below[-1]) or len(columns) not in (2, 3):
        return ()
    has_numbers_below = any(
        all(_is_number(each[at]) for each in below if at < len(each)) for at in columns
    )
    # Such as `word_1` and `word_2`.
    stem = names[columns[0]].removesuffix("1")
    is_twin = names[columns[1]] == f"{stem}2" and not any(
        name.startswith(stem) for each in below for name in tables.column_names(each)
    )
    return columns if not any(map(_is_number, row)) and (has_numbers_below or is_twin) else ()


def _plain_weights(block: Line) -> Line:
    """With networkx's dictionaries of attributes reduced to their weight."""
    if "}" not in block.text:
        return block
    return block._replace(text=_ATTRIBUTES.sub(lambda m: m[1] + (m[2] or "1"), block.text))


def _cells(text: str, delimiter: str, is_quoted: bool) -> list[str]:
    if is_quoted:
        return tables.split_cells(text, delimiter)
    return text.split(None if delimiter == " " else delimiter)


def _split(lines: pa.Array, layout: Layout) -> pa.ListArray:
    if layout.delimiter == " " and not layout.is_quoted:
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    if layout.is_quoted and pc.any(quoted := pc.match_substring(lines, '"')).as_py():
        # No line holds a NUL, so that can stand for the delimiters outside quotation marks.
        parsed = [
            tables.split_cells(text, layout.delimiter) for text in lines.filter(quoted).to_pylist()
        ]
        plain = pc.replace_substring(lines, layout.delimiter, "\0")
        lines = pc.replace_with_mask(plain, quoted, pa.array(map("\0".join, parsed), pa.string()))
        return pc.split_pattern(lines, "\0")
    return pc.split_pattern(lines, layout.delimiter)


def _numbers(cells: pa.Array) -> Float[np.ndarray, " cells"]:
    """NaN where a cell is no number."""
    try:
        return cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        cells = pc.ascii_trim_whitespace(cells)
        return _numbers(pc.if_else(pc.match_substring_regex(cells, NUMBER), cells, "nan"))


def _parse(block: Line, layout: Layout) -> Edges:
    """Most blocks are plain enough for Arrow's CSV reader. Any other goes line by line."""
    if layout.delimiter == _JSON:
        return _edges(block, layout, *_json_columns(block))
    block = _plain_weights(block)
    if layout.delimiter != " " and not (layout.is_quoted and '"' in block.text):
        with contextlib.suppress(pa.ArrowInvalid, UserError):
            return _edges(block, layout, *_plain_columns(block, layout))
    return _edges(block, layout, *_any_columns(block, layout))


def _json_columns(block: Line) -> tuple[Rows, list[pa.Array]]:
    rows = list(tables.json_rows(reading.lines_of(block)))
    # Not as text cells: NA is a name here.
    causes, effects, weights = (
        [
            str(value) if isinstance(value := row.raw(*role), str | int | float) else ""
            for row in rows
        ]
        for role in _ROLES
    )
    weights = [
        w or "1" * row.fields.keys().isdisjoint(_ROLES[2])
        for w, row in zip(weights, rows, strict=True)
    ]
    places = np.array([row.line.number - block.number for row in rows], int)
    return places, [pa.array(cells, pa.string()) for cells in (causes, effects, weights)]


def _plain_columns(block: Line, layout: Layout) -> tuple[Rows, list[pa.Array]]:
    names, text = list(map(str, range(layout.cells))), block.text.encode()
    table = pyarrow.csv.read_csv(
        pa.py_buffer(text),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
        pyarrow.csv.ParseOptions(delimiter=layout.delimiter, quote_char=False),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    )
    return np.arange(len(table)), [table[column].combine_chunks() for column in layout.columns]


def _any_columns(block: Line, layout: Layout) -> tuple[Rows, list[pa.Array]]:
    lines = pc.split_pattern(pa.array([block.text]), "\n").flatten()
    lines = pc.ascii_rtrim(lines, layout.delimiter + " \t")
    rows, split = np.flatnonzero(pc.binary_length(lines)), _split(lines, layout)
    offsets = split.offsets.to_numpy()
    counts = np.diff(offsets)[rows]
    wrong = (counts <= max(layout.columns)) | (counts > layout.cells)
    _refuse(block, rows, wrong, f"give it {layout.cells} cells like the first row")
    return rows, [split.values.take(offsets[rows] + column) for column in layout.columns]


def _refuse(block: Line, rows: Rows, faulty: Bool[np.ndarray, " rows"], remedy: str) -> None:
    if faulty.any():
        row = int(rows[faulty.argmax()])
        text = block.text.split("\n")[row].rstrip()
        raise UserError(f"{block.path}:{block.number + row}: {text!r:.60} is no edge; {remedy}")


def _edges(block: Line, layout: Layout, rows: Rows, columns: list[pa.Array]) -> Edges:
    def refuse(faulty: Bool[np.ndarray, " rows"], remedy: str) -> None:
        _refuse(block, rows, faulty, remedy)

    causes, effects, *rest = columns
    weights = _numbers(rest[0]) if rest else np.ones(len(rows))
    refuse(~((weights >= 0) & (weights < 1e100)), "write its count as a number such as 3 or 0.5")

    ambiguous = 0
    if layout.columns[0] == layout.columns[1]:
        sides = pc.split_pattern(causes, ARROW)
        counts = np.diff(sides.offsets)
        refuse(counts < 2, f"start it with cause{ARROW}effect")
        clear = counts == 2
        starts, rows, weights = sides.offsets.to_numpy()[:-1][clear], rows[clear], weights[clear]
        causes, effects = sides.values.take(starts), sides.values.take(starts + 1)
        ambiguous = len(clear) - len(rows)

    encoded = pa.concat_arrays([causes, effects]).dictionary_encode()
    names = pc.ascii_trim_whitespace(encoded.dictionary)
    ends = encoded.indices.to_numpy().reshape(2, -1)
    lengths = pc.utf8_length(names).to_numpy()
    if (unfit := (lengths == 0) | (lengths > LONGEST_NAME)).any():
        refuse(unfit[ends].any(0), f"give each node a name of 1 to {LONGEST_NAME} characters")
    return Edges(names, ends, weights, ambiguous)
