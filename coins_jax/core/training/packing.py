"""Packs examples into rows of one shape, so that almost no work goes into padding."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, Shaped


def largest[Shape: tuple[int, ...]](sizes: Sequence[Shape]) -> Shape:
    """The least shape that holds each of `sizes`."""
    return type(sizes[0])(*np.max(sizes, axis=0).tolist())


def assign(sizes: Sequence[tuple[int, ...]], shape: tuple[int, ...]) -> list[list[int]]:
    """The examples of each row of `shape`, by first-fit decreasing."""
    rows: list[list[int]] = []
    room = np.tile(shape, (len(sizes), 1))
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        row = (room[: len(rows) + 1] >= sizes[index]).all(1).argmax()
        room[row] -= sizes[index]
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
    return rows


class Packing:
    """Sequences of `lengths` laid end to end in rows. An example's sequences share a row.

    Sequences are numbered in the order of their examples, which have `counts` of them each.
    """

    def __init__(
        self, assigned: Sequence[Sequence[int]], counts: Sequence[int], lengths: Sequence[int]
    ):
        edges = np.cumsum([0, *counts], dtype=int)
        self.rows = [[n for at in row for n in range(edges[at], edges[at + 1])] for row in assigned]
        self.starts, self.rank = np.zeros((2, len(lengths)), np.int32)
        for row in self.rows:
            self.starts[row] = np.cumsum([0, *(lengths[number] for number in row[:-1])])
            self.rank[row] = range(len(row))

    def spread(
        self, values: Sequence | np.ndarray, width: int, dtype: type = np.int32
    ) -> np.ndarray:
        """Rows of `width` from each sequence's value or values, one sequence after the other."""
        array: np.ndarray = np.zeros((len(self.rows), width), dtype)
        for out, row in zip(array, self.rows, strict=True):
            joined = np.hstack([values[number] for number in row])
            out[: len(joined)] = joined
        return array

    def places(self, places: Sequence[np.ndarray], width: int) -> Int[np.ndarray, "rows width"]:
        """As `spread`, for places within each sequence."""
        return self.spread([each + at for each, at in zip(places, self.starts, strict=True)], width)

    def gather(self, values: Shaped[np.ndarray, "rows sequences"]) -> Shaped[np.ndarray, " all"]:
        """The inverse of `spread`, for one value a sequence."""
        result = np.zeros(len(self.starts), values.dtype)
        for row, found in zip(self.rows, values, strict=True):
            result[row] = found[: len(row)]
        return result
