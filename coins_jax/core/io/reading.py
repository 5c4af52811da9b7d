"""From a data path to numbered lines of text. Parquet files and JSON arrays become JSON lines."""

import contextlib
import gzip
import io
import itertools
import json
import logging
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io import datasets
from coins_jax.core.io.files import named

logger = logging.getLogger(__name__)

LONGEST_LINE = 1_000_000
# Of the stories, rules or questions of one path, which training holds in memory.
MOST_BYTES = 10**9
# Text shrinks about fivefold. A .gz is refused if its first 64 MB came from under a hundredth.
MOST_PACKED, _PROBE = 100, 2**26
DEEPEST_JSON = 20
# `check` listens here for what each file is read as.
LAYOUTS = logging.getLogger(f"{__name__}.layouts")
LAYOUTS.propagate = False

_HEAD_LINES = 30
_NOT_DATA = re.compile(
    r"[.]|~\$|(readme|licen[sc]e|copying|notice|thumbs\.db|desktop\.ini)\b", re.I
)
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_PARQUET = b"PAR1"
# An array, or one object spread over lines. `[[` before a word marks a written sentence.
_JSON_DOCUMENT = re.compile(
    rb'(\xef\xbb\xbf)?\s*(?!\[\[ ?(?!null|NaN)[A-Za-z\x80-\xff])(\[\s*[\[{"]|\{[ \r]*\n)'
)
# By how they start: formats that are not text, and what to do with each.
_BINARY = {
    rb"PK\x03\x04.*(Content_Types|xl/|docProps|opendocument\.spreadsheet)|\xd0\xcf\x11\xe0": (
        "an Office file such as .xlsx; save it as CSV UTF-8"
    ),
    rb"PK\x03\x04": "a zip archive; unpack it and name its files",
    rb".{257}ustar {0,2}\0": "a tar archive; unpack it and name its files",
    rb"\x1f\x8b": "packed with gzip; end its name in .gz",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed, but not with gzip; unpack it",
    rb"\d+ \d+\n[^ \n]+ .{0,400}[\x00-\x08\x0e-\x1f]": (
        "in word2vec's binary format; save it as text, with binary=False"
    ),
    rb"\x80[\x02-\x05]": "a pickle, which is never opened; save its content as CSV or JSON lines",
    rb"ARROW1|\xff{4}": "an Arrow file; save it as Parquet",
    rb"%PDF-\d": "a PDF; save its text as UTF-8",
    rb"SQLite format": "an SQLite database; save its table as CSV",
}


class Line(NamedTuple):
    """A line without its line end. `number` counts from 1."""

    path: Path
    number: int
    text: str

    @property
    def where(self) -> str:
        return f"{self.path}:{self.number}"

    @property
    def name(self) -> str:
        """The id of a record that has none of its own."""
        return f"{self.path.name}:{self.number}".encode(errors="replace").decode()


def data_files(path: str) -> list[Path]:
    """The file `path`, or that folder's files in order, less hidden ones, READMEs and licences."""
    if path.startswith(datasets.PREFIX):
        return [datasets.as_file(path)]
    root = named(path)
    if not path or not (path == "-" or root.exists()):
        raise UserError(f"{path or repr(path)}: no such file or folder; check the path")
    if not root.is_dir():
        return [root]
    entries = sorted(entry for entry in root.iterdir() if not _NOT_DATA.match(entry.name))
    files = [entry for entry in entries if not entry.is_dir()]
    if not files:
        raise UserError(f"{path}: no data files in this folder; name a file, or a folder of files")
    if folders := [entry.name for entry in entries if entry.is_dir()]:
        logger.warning("%s: folders inside it are not read: %s", path, ", ".join(folders))
    return files


def require_fits(files: Iterable[Path]) -> None:
    """Refuses files that, unpacked, are too large to hold in memory."""
    room = MOST_BYTES
    for file in (file for file in files if file.is_file()):
        if _is_packed(file):
            with _opened(file) as stream:
                while room >= 0 and (chunk := stream.read(_PROBE)):
                    room -= len(chunk)
        else:
            room -= file.stat().length
        if room < 0:
            raise _too_large(file)


def _too_large(file: Path) -> UserError:
    return UserError(
        f"{file}: at most {MOST_BYTES / 1e9:g} GB of this kind is held in memory, and this "
        "unpacks to more; name a part of it"
    )


def read_as(line: Line, layout: str) -> None:
    LAYOUTS.debug("%s: %s", line.path, layout)


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".tgz")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        file: Any = sys.stdin.buffer if str(path) == "-" else path.open("rb")
        with file:
            if _is_packed(path):
                is_large = len(gzip.GzipFile(fileobj=file).read(_PROBE)) == _PROBE
                if is_large and file.tell() * MOST_PACKED < _PROBE:
                    raise UserError(
                        f"{path}: unpacks to over {MOST_PACKED} times its size, which text does "
                        "not; if it is the right file, unpack it first"
                    )
                file.seek(0)
                file = gzip.GzipFile(fileobj=file)
            yield io.BufferedReader(file, 4096)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{path}: {reason}; name a file that can be read") from error


def read_blocks(path: Path, size: int) -> Iterator[Line]:
    """Whole lines of about `size` characters at once. The path "-" is standard input."""
    with _opened(path) as file:
        start = file.peek()
        for pattern, remedy in _BINARY.items():
            if re.match(pattern, start, re.S):
                raise UserError(f"{path} is {remedy}")
        # Bad bytes are let through as surrogates so that the message can name their line.
        stream = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        if start.startswith(_PARQUET):
            blocks = _as_json_lines(_parquet_records(path, file))
        elif _JSON_DOCUMENT.match(start):
            blocks = _as_json_lines(_json_records(path, stream.read(MOST_BYTES + 1)))
        else:
            blocks = iter(lambda: stream.read(size) + stream.readline(LONGEST_LINE + 1), "")
        number = 1
        for text in blocks:
            _require_text(block := Line(path, number, text))
            if len(text) - text.rfind("\n") - 1 > LONGEST_LINE:
                raise UserError(
                    f"{path}:{number + text.count('\n')}: a line of over {LONGEST_LINE:,} "
                    "characters; write one item a line"
                )
            yield block._replace(text=text.removesuffix("\n"))
            number += text.count("\n")


def _require_text(block: Line) -> None:
    text = block.text
    if ("\0" in text or not text.isascii()) and (bad := _NOT_UTF8.search(text)):
        number = block.number + text.count("\n", 0, bad.start())
        raise UserError(f"{block.path}:{number}: not UTF-8 text; save the file as UTF-8")


def lines_of(block: Line) -> Iterator[Line]:
    numbered = enumerate(block.text.split("\n"), block.number)
    return (Line(block.path, number, text) for number, text in numbered)


def read_lines(path: Path) -> Iterator[Line]:
    """Every line of a UTF-8 file, blank ones included."""
    return itertools.chain.from_iterable(map(lines_of, read_blocks(path, 2**13)))


def peek(lines: Iterable[Line]) -> tuple[list[Line], Iterator[Line]]:
    """The first few lines that are not blank, and all lines again: a pipe can be read only once."""
    ahead, again = itertools.tee(lines)
    return list(itertools.islice(filled(ahead), _HEAD_LINES)), again


def filled(lines: Iterable[Line]) -> Iterator[Line]:
    return (line for line in lines if line.text.strip())


def to_json(value: Any) -> str:
    """Arrays become lists, and whatever else JSON lacks, such as pandas' NA, null."""

    def plain(other: Any) -> Any:
        if isinstance(other, bytes):
            return other.decode(errors="surrogateescape")
        if hasattr(other, "keys"):
            return dict(other)
        return other.tolist() if hasattr(other, "tolist") else None

    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=plain)


def _as_json_lines(records: Iterable[Any]) -> Iterator[str]:
    for batch in itertools.batched(records, 1024):
        texts = (to_json(each if isinstance(each, dict) else {"text": each}) for each in batch)
        yield "\n".join(texts) + "\n"


def _parquet_records(path: Path, file: io.BufferedReader) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # Slow to import.

    try:
        table = pyarrow.parquet.ParquetFile(file if file.seekable() else io.BytesIO(file.read()))
        read_as(Line(path, 1, ""), f"Parquet with {', '.join(table.schema_arrow.names)}")
        for batch in table.iter_batches(1024):
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: damaged Parquet ({error}); write it again") from error


def _json_records(path: Path, text: str) -> list[Any]:
    if len(text) > MOST_BYTES:
        raise _too_large(path)
    _require_text(whole := Line(path, 1, text))
    read_as(whole, "JSON, its items numbered from 1")
    return value if isinstance(value := parse_json(whole), list) else [value]


def parse_json(line: Line) -> Any:
    """The one place where a user's JSON is parsed. What it returns is safe to print and store."""
    too_deep = f"{line.where}: JSON nested over {DEEPEST_JSON} deep; write plain records"
    try:
        value = json.loads(line.text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{line.path}:{line.number + error.lineno - 1}: bad JSON ({error.msg}); "
            "write one object a line, or one array of them"
        ) from error
    except RecursionError as error:
        raise UserError(too_deep) from error
    except ValueError as error:
        raise UserError(f"{line.where}: a number of thousands of digits; shorten it") from error
    level = [value]
    for _ in range(DEEPEST_JSON):
        nested = (each for each in level if isinstance(each, list | dict))
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
        if not level:
            break
    else:
        raise UserError(too_deep)
    if "\\ud" in line.text.lower() or not line.text.isascii():
        try:
            to_json(value).encode()
        except UnicodeEncodeError as error:
            raise UserError(f"{line.where}: holds half a character; remove it") from error
    return value
