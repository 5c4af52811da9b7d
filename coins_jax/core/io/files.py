"""Files on disk or at gs://: written so that a reader never sees half of one, and fingerprinted."""

import contextlib
import hashlib
import json
import os
import pathlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TextIO, cast

from etils.epath import Path, PathLike

from coins_jax.core.errors import UserError

_DRAFT = ".part"


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def local(path: PathLike) -> pathlib.Path:
    """The file itself or a temporary copy of it, for libraries that read from disk only."""
    if not is_remote(path):
        return pathlib.Path(path)
    import fsspec

    return pathlib.Path(fsspec.open_local(f"simplecache::{path}"))


def children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def files_under(folder: Path) -> Iterator[Path]:
    for path in children(folder):
        yield from files_under(path) if path.is_dir() else [path]


def remove(path: Path) -> None:
    if path.exists():
        Path(path).rmtree()


def _draft(path: Path) -> Path:
    return path.parent / f".{path.name}.{os.getpid()}{_DRAFT}"


def remove_drafts(folder: Path) -> None:
    """Clears away what killed writers left."""
    for path in children(folder):
        if path.name.startswith(".") and path.name.endswith(_DRAFT):
            remove(path)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds `path` to an error, such as that of a full disk, which names no file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` only once it is complete."""
    draft = _draft(path)
    try:
        with naming(path), draft.open("w") as file:
            yield cast(TextIO, file)
            if not is_remote(path):
                # Otherwise a power cut could keep the new name and lose the content.
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        remove(draft)
        raise


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which is left at `path` only if filling it succeeds."""
    if children(path) or (path.exists() and not path.is_dir()):
        raise UserError(f"{path} exists and is not empty; name a new folder, or delete it")
    # A bucket cannot rename a folder, and an empty folder may be a mount point.
    draft = path if is_remote(path) or path.exists() else _draft(path)
    draft.mkdir(parents=True, exist_ok=True)
    try:
        with naming(path):
            yield draft
    except BaseException:
        for each in children(draft) if draft == path else [draft]:
            remove(each)
        raise
    if draft != path:
        draft.rename(path)


def to_line(record: Any) -> str:
    return json.dumps(record, ensure_ascii=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        print(json.dumps(value, indent=2, ensure_ascii=False), file=file)


def write_lines(path: Path, records: Iterable[Any]) -> None:
    with replacing(path) as file:
        file.writelines(map(to_line, records))


def read_json(path: Path | pathlib.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: damaged ({error}); restore it, or use a new workdir") from error


def read_json_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_sealed(path: Path, value: Any) -> None:
    """JSON with a checksum of its own."""
    write_lines(path, [{"checksum": hash_texts([json.dumps(value)]), "value": value}])


def read_sealed(path: Path) -> Any:
    """What `write_sealed` wrote; None if the file is absent or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        sealed = json.loads(path.read_bytes())
        if sealed["checksum"] == hash_texts([json.dumps(sealed["value"])]):
            return sealed["value"]
    return None


def digests(paths: Iterable[PathLike]) -> list[str]:
    """Each file's SHA-256."""

    def digest(path: PathLike) -> str:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(digest, paths))


def hash_files(paths: Iterable[PathLike]) -> str:
    return hash_texts(digests(paths))


def hash_texts(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
