"""Event vectors on disk: this project's .npz, and word2vec text from other tools."""

import dataclasses
import functools
import zipfile
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from etils.epath import Path
from jaxtyping import Float

from coins_jax.core.errors import UserError
from coins_jax.core.io import reading
from coins_jax.core.io.word_vectors import read_word_vectors

FORMAT_VERSION = 1
# PGR's nodes are predicates with a role.
ROLE = "_subj"


@dataclasses.dataclass(frozen=True)
class Vectors:
    names: Sequence[str]
    vectors: Float[np.ndarray, "names width"]
    # Nodes of the graph that got no vector.
    left_out: Sequence[str] = ()

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        exact = {name: row for row, name in enumerate(self.names)}
        return {name.lower(): row for name, row in exact.items()} | exact

    def row(self, lemma: str) -> int | None:
        return self._rows.get(lemma, self._rows.get(lemma + ROLE))

    def write(self, file: BinaryIO) -> None:
        np.savez(
            file,
            format_version=FORMAT_VERSION,
            names=np.array(self.names, str),
            vectors=self.vectors,
            left_out=np.array(self.left_out, str),
        )


def unit_rows(matrix: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows width"]:
    lengths = np.linalg.norm(matrix.astype(np.float64), axis=1, keepdims=True)
    # Rows that have unit length already keep their last bits, and zeros stay zeros.
    return (matrix / np.where((abs(lengths - 1) < 1e-6) | (lengths == 0), 1, lengths)).astype(
        np.float32
    )


def read_vectors(path: str | Path) -> Vectors:
    """The vectors of a .npz or a word2vec text file, scaled to unit length."""
    file, *others = reading.data_files(str(path))
    is_npz = not others and (file.suffix == ".npz" or _holds_arrays(file))
    found = _from_npz(file) if is_npz else Vectors(*read_word_vectors(str(path)))
    if (unfit := ~np.isfinite(found.vectors).all(1)).any():
        name = found.names[int(unfit.argmax())]
        raise UserError(f"{file}: the vector of {name!r} is not finite; remove or mend it")
    if len(set(found.names)) < len(found.names):
        names, counts = np.unique(found.names, return_counts=True)
        raise UserError(f"{file}: {str(names[counts.argmax()])!r} has two vectors; keep one")
    # To the model a zero vector, as `<pad>` often has, is no event.
    names, has_vector = np.array(found.names, object), found.vectors.any(1)
    if not has_vector.any():
        raise UserError(f"{file}: every vector is zero; name a file of trained vectors")
    left_out = [*found.left_out, *names[~has_vector]]
    return Vectors(names[has_vector].tolist(), unit_rows(found.vectors[has_vector]), left_out)


def _holds_arrays(file: Path) -> bool:
    if not (file.is_file() and zipfile.is_zipfile(file)):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def _from_npz(path: reading.Path) -> Vectors:
    layout = "save a text array `names` and a matrix `vectors` with a row for each, and no pickles"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if (version := arrays.get("format_version", 1)) > FORMAT_VERSION:
                raise UserError(f"{path} has format version {version}; upgrade coins-jax")
            names, vectors = arrays["names"].astype(str), arrays["vectors"].astype(np.float32)
            left_out = arrays.get("left_out", np.array([])).tolist()
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(f"{path}: cannot be read ({error}); {layout}") from error
    if vectors.ndim != 2 or names.shape != vectors.shape[:1] or not vectors.size:
        raise UserError(f"{path}: names {names.shape} and vectors {vectors.shape} differ; {layout}")
    return Vectors(names.tolist(), vectors, left_out)
