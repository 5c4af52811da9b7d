"""Where `--output` may lead: never over an input, a run's own file or a protected one."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from typing import TextIO

from etils.epath import Path, PathLike

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.workflow import stages


def destination(
    output: Path | None, *inputs: PathLike
) -> contextlib.AbstractContextManager[TextIO]:
    """Standard output, or a file that is replaced only once all has been written.

    `inputs` are the files and folders that the command reads.
    """
    if output is None:
        return contextlib.nullcontext(sys.stdout)
    if output.is_dir() or not (files.is_remote(output) or files.real(output).parent.is_dir()):
        raise UserError(f"{output} cannot be written; name a file in a folder that exists")
    is_stream = os.path.exists(output) and not os.path.isfile(output)
    if not is_stream:
        if any(is_same(output, file) for file in _files_of(inputs)):
            raise UserError(f"{output} is read by this command; name another file for the output")
        _refuse_a_runs_own(output)
    # A pipe or a device must be written to, not replaced, also where it stands for a file.
    if is_stream or str(output).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return open(output, "a", encoding="utf-8")
    if os.path.exists(output) and not (
        os.access(output, os.W_OK) and os.stat(output).st_mode & 0o222
    ):
        raise UserError(f"{output} is write-protected; name another file, or allow writing")
    return files.replacing(output)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which is left at `path` only if filling it succeeds."""
    if files.children(path) or (path.exists() and not path.is_dir()):
        raise UserError(f"{path} exists and is not empty; name a new folder, or delete it")
    _refuse_a_runs_own(path := files.real(path))
    # A bucket cannot rename a folder, and an empty folder may be a mount point.
    draft = path if files.is_remote(path) or path.exists() else files.draft_of(path)
    new_parents = [] if draft == path else [each for each in path.parents if not each.exists()]
    draft.mkdir(parents=True, exist_ok=True)
    try:
        with files.naming(path):
            yield draft
    except BaseException:
        for each in files.children(draft) if draft == path else [draft]:
            files.remove(each)
        for parent in new_parents:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise
    if draft != path:
        draft.rename(path)


def is_same(output: Path, other: PathLike) -> bool:
    """Under whichever names and links. The path "-" is standard input."""
    with contextlib.suppress(OSError, ValueError):
        found = os.fstat(sys.stdin.fileno()) if os.fspath(other) == "-" else os.stat(other)
        return stat.S_ISREG(found.st_mode) and os.path.samestat(os.stat(output), found)
    return files.real(output) == files.real(other)


def _files_of(inputs: tuple[PathLike, ...]) -> Iterator[Path]:
    for path in (Path(each).expanduser() for each in inputs if each):
        yield from files.children(path) or [path]


def _refuse_a_runs_own(output: Path) -> None:
    path = files.real(output)
    for entry in (path, *path.parents):
        if stages.is_own(entry):
            raise UserError(
                f"{output} belongs to the run in {entry.parent}; name another place for the output"
            )
