"""Files on disk or at gs://: written so that a reader never sees half of one, and fingerprinted."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TextIO, cast

from etils.epath import Path, PathLike

from coins_jax.core.errors import UserError

# No other program gives its files this ending.
_DRAFT = ".coins-jax-draft"
# The bytes from which a file is not read whole without need.
LARGE = 2**26


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def named(path: PathLike) -> Path:
    """A path that the user gave."""
    if is_remote(path):
        import fsspec.config

        # With TensorFlow installed etils would use its gfile, whose files lack `readinto`.
        os.environ.setdefault("EPATH_USE_TF", "false")
        # Orbax and other hosts write to a bucket too, so its listings may not be cached.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return Path(path).expanduser()


def real(path: PathLike) -> Path:
    """The path in full and through any links, so that it outlasts a change of directory."""
    return named(path) if is_remote(path) else Path(os.path.realpath(named(path)))


@functools.cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory()


def local(path: PathLike) -> pathlib.Path:
    """The file itself or a temporary copy of it, for libraries that read from disk only."""
    if not is_remote(path):
        return pathlib.Path(path)
    import fsspec

    # Under its own name, which tells readers its format.
    options = {"same_names": True, "cache_storage": tempfile.mkdtemp(dir=scratch().name)}
    return pathlib.Path(fsspec.open_local(f"simplecache::{path}", simplecache=options))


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


def _digest(path: PathLike) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()


def digests(paths: Iterable[PathLike]) -> list[str]:
    """Each file's SHA-256."""
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(_digest, paths))


def hash_files(paths: Iterable[PathLike]) -> str:
    return hash_texts(digests(paths))


@dataclasses.dataclass
class Digests:
    """Knows a large file again by its path, size and time of change."""

    of_large_files: dict[str, str]

    def hash_files(self, paths: Sequence[Path]) -> str:
        def digest(path: Path) -> str:
            if (found := path.stat()).length < LARGE:
                return _digest(path)
            stamp = hash_texts([ascii(real(path)), str(found.length), str(found.mtime)])
            if stamp not in self.of_large_files:
                self.of_large_files[stamp] = _digest(path)
            return self.of_large_files[stamp]

        with ThreadPoolExecutor(8) as threads:
            return hash_texts(threads.map(digest, paths))


def hash_texts(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
