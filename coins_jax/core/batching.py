"""Which items go together: shuffled by step for training, by size and resumably for inference."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from coins_jax.core.files import hash_texts, read_json_lines, to_line

Item = TypeVar("Item")
Result = TypeVar("Result")


@functools.lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> Int[np.ndarray, " count"]:
    return np.random.default_rng([seed, epoch]).permutation(count)


def batch_indices(count: int, batch_size: int, seed: int, step: int) -> Int[np.ndarray, " batch"]:
    """The items of a training step. Each epoch takes every item once, in an order of its own."""
    epoch, batch = divmod(step, math.ceil(count / batch_size))
    return _epoch_order(count, seed, epoch)[batch * batch_size :][:batch_size]


def bucket(size: int, smallest: int, factor: int = 2) -> int:
    """`size` rounded up to one of few values, so that few programs are compiled."""
    while smallest < size:
        smallest *= factor
    return smallest


def round_up(count: float, step: int) -> int:
    return int(-(-count // step) * step)


def assign(sizes: Sequence[tuple[int, ...]], shape: tuple[int, ...]) -> list[list[int]]:
    """The examples of each row of `shape`: longest first, each into the first row with room."""
    rows: list[list[int]] = []
    room = np.tile(shape, (len(sizes), 1))
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        row = (room[: len(rows) + 1] >= sizes[index]).all(1).argmax()
        room[row] -= sizes[index]
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
    return rows


def windows(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Consecutive lists of `size` items, for work on a stream in bounded memory."""
    stream = iter(items)
    return iter(lambda: list(itertools.islice(stream, size)), [])


def draw(items: Sequence[Item], keys: Sequence[str], count: int, seed: int) -> list[Item]:
    """The items of `count` keys, chosen by content so that their order does not matter."""
    drawn = set(sorted(set(keys), key=lambda key: hash_texts([str(seed), key]))[:count])
    return [item for item, key in zip(items, keys, strict=True) if key in drawn]


def map_in_batches(
    work: Callable[[Sequence[Item], int], Sequence[Result]],
    items: Sequence[Item],
    *,
    size: Callable[[Item], Any],
    batch_size: int,
    bar: tqdm,
    journal: Path | None = None,
) -> list[Result]:
    """The result for each item. `work` takes a batch and the number of rows to fill it up to.

    A `journal` keeps each finished batch, as JSON, for a later call to go on from.
    """
    results: dict[int, Result] = {}
    if journal and journal.exists():
        # A kill can tear the last line.
        os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
        results = {index: result for batch in read_json_lines(journal) for index, result in batch}
        bar.n = bar.initial = bar.last_print_n = len(results)
    waiting = sorted(sorted(set(range(len(items))) - set(results)), key=lambda at: size(items[at]))
    rows = min(batch_size, bucket(len(items), 1, factor=4))
    for start in range(0, len(waiting), rows):
        indices = waiting[start : start + rows]
        batch = list(zip(indices, work([items[at] for at in indices], rows), strict=True))
        if journal:
            with journal.open("a", encoding="utf-8") as file:
                file.write(to_line(batch))
        results.update(batch)
        bar.update(len(batch))
    return [results[index] for index in range(len(items))]
