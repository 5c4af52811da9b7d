"""Which items go together: shuffled by step for training, by size for inference."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from coins_jax.core.io.files import hash_texts


@functools.lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> Int[np.ndarray, " count"]:
    return np.random.default_rng([seed, epoch]).permutation(count)


def batch_indices(count: int, batch_size: int, seed: int, step: int) -> Int[np.ndarray, " batch"]:
    """The items of a training step. Each epoch takes every item once, in an order of its own."""
    epoch, batch = divmod(step, math.ceil(count / batch_size))
    return _epoch_order(count, seed, epoch)[batch * batch_size :][:batch_size]


@dataclasses.dataclass(frozen=True)
class Epochs:
    """So many `epochs` over `count` items."""

    count: int
    batch_size: int
    epochs: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.count / self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def batch(self, seed: int, step: int) -> Int[np.ndarray, " batch"]:
        return batch_indices(self.count, self.batch_size, seed, step)

    def sample(self, steps: int) -> list[Int[np.ndarray, " batch"]]:
        """Batches to choose a row's shape by. All seeds share them, and so their compiled step."""
        return [self.batch(0, step) for step in range(min(steps, self.steps))]


def bucket(size: int, smallest: int) -> int:
    """`size` rounded up to one of few values, so that few programs are compiled."""
    while smallest < size:
        smallest *= 2
    return smallest


def round_up(count: float, step: int) -> int:
    return int(-(-count // step) * step)


def windows[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Consecutive lists of `size` items, for work on a stream in bounded memory."""
    stream = iter(items)
    return iter(lambda: list(itertools.islice(stream, size)), [])


def draw[Item](items: Sequence[Item], keys: Sequence[str], count: int, seed: int) -> list[Item]:
    """The items of `count` keys, chosen by content so that their order does not matter."""
    drawn = set(sorted(set(keys), key=lambda key: hash_texts([str(seed), key]))[:count])
    return [item for item, key in zip(items, keys, strict=True) if key in drawn]


def sorted_batches[Item](
    items: Sequence[Item],
    size: Callable[[Item], Any],
    batch_size: int,
    done: Collection[int] = (),
    hosts: int = 1,
) -> tuple[int, list[list[int]]]:
    """The rows to fill each batch up to, and batches of the indices not `done`, by size.

    Large batches shrink so that the hosts get equal shares, and the last is nearly full.
    """
    batches = round_up(max(1, len(items)) / batch_size, hosts)
    rows = bucket(math.ceil(len(items) / batches), 4 if len(items) > 1 else 1)
    if rows > 64:
        rows = round_up(len(items) / batches, rows // 8)
    rows = min(batch_size, rows)
    waiting = (index for index in range(len(items)) if index not in done)
    return rows, list(windows(sorted(waiting, key=lambda index: size(items[index])), rows))


def map_in_batches[Item, Result](
    work: Callable[[Sequence[Item], int], Sequence[Result]],
    items: Sequence[Item],
    *,
    size: Callable[[Item], Any],
    batch_size: int,
    bar: tqdm,
) -> list[Result]:
    """The result for each item. `work` takes a batch and the number of rows to fill it up to."""
    results: dict[int, Result] = {}
    rows, batches = sorted_batches(items, size, batch_size)
    for indices in batches:
        results.update(zip(indices, work([items[index] for index in indices], rows), strict=True))
        bar.update(len(indices))
    return [results[index] for index in range(len(items))]
