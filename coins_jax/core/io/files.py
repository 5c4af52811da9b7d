"""Files on disk or at gs://: written so that a reader never sees half of one, and fingerprinted."""

import contextlib
import hashlib
import json
import os
import pathlib
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TextIO, cast

from etils.epath import Path, PathLike

from coins_jax.core.errors import UserError

# No other program gives its files this ending.
_DRAFT = ".coins-jax-draft"


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def named(path: PathLike) -> Path:
    """A path that the user gave."""
    if is_remote(path):
        import fsspec.config

        # Orbax and other hosts write to a bucket too, so its listings may not be cached.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return Path(path).expanduser()


def real(path: PathLike) -> Path:
    """The path in full and through any links, so that it outlasts a change of directory."""
    return named(path) if is_remote(path) else Path(os.path.realpath(named(path)))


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
    if os.path.islink(path):
        os.unlink(path)
    elif path.exists():
        Path(path).rmtree()


def draft_of(path: Path) -> Path:
    return path.parent / f".{hash_texts([ascii(path.name)])}.{os.getpid()}{_DRAFT}"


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
    draft = draft_of(target := real(path))
    try:
        with naming(path), draft.open("w") as file:
            if os.path.exists(target):
                shutil.copymode(target, draft)
            yield cast(TextIO, file)
            if not is_remote(path):
                # Otherwise a power cut could keep the new name and lose the content.
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    except BaseException:
        remove(draft)
        raise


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
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    except ValueError as error:
        raise UserError(f"{path}: damaged ({error}); restore it") from error


def write_with_checksum(path: Path, value: Any) -> None:
    """JSON with a checksum of its own."""
    write_lines(path, [{"checksum": hash_texts([json.dumps(value)]), "value": value}])


def read_with_checksum(path: Path) -> Any:
    """What `write_with_checksum` wrote; None if the file is absent or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["checksum"] == hash_texts([json.dumps(stored["value"])]):
            return stored["value"]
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
