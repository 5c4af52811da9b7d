"""A corpus of pairs as a stream: less those that give questions away, sampled in bounded memory."""

import collections
import hashlib
import heapq
import os
import random
from collections.abc import Collection, Iterator, Sequence

from coins_jax.core.errors import UserError
from coins_jax.core.io import files, reading
from coins_jax.core.progress import progress
from coins_jax.core.text.sentences import detokenize, ends_sentence
from coins_jax.core.training.batching import windows
from erec_jax.data.pair_files import draw_pairs, parse_pairs
from erec_jax.data.questions import without_labels
from erec_jax.data.records import Pair, Task

# Stage 2 holds its pairs in memory.
MOST_PAIRS = 2_000_000
# What thinning keeps for each pair that is wanted: several lines.
BYTES_A_PAIR = 500


def pair_files(paths: str) -> list[reading.Path]:
    """The files of one path, or of several with commas between them."""
    parts = [paths] if os.path.exists(paths) else paths.split(",")
    return [file for part in parts for file in without_labels(reading.data_files(part.strip()))]


class PairStream:
    """One pass over `files`. `counts` tells what has been read and left out so far."""

    def __init__(self, files: Sequence[reading.Path], task: Task, held_out: Collection[str] = ()):
        self.files, self.task, self.held_out = files, task, held_out
        self.counts = collections.Counter(read=0, in_dev_or_test=0, without_words=0)

    def _keyed(self, share: float = 1, seed: int = 0) -> Iterator[tuple[str, Pair]]:
        chosen = (draw < share for draw in iter(random.Random(seed).random, None))
        for file in self.files:
            before, task = self.counts["read"], self.task
            pairs = draw_pairs(file, task, chosen) if share < 1 else parse_pairs(file, task)
            for pair in progress(file.name, None, "pair", items=pairs):
                self.counts["read"] += 1
                if (key := pair.key) in self.held_out:
                    self.counts["in_dev_or_test"] += 1
                elif key.startswith(" "):
                    self.counts["without_words"] += 1
                else:
                    yield key, pair
            if self.counts["read"] == before and share >= 1:
                raise UserError(f"{file}: holds no causal pairs; name files that do")

    def __iter__(self) -> Iterator[Pair]:
        return (_as_sentences(pair) for _, pair in self._keyed())

    def sample(self, count: int, seed: int) -> list[Pair]:
        """`count` distinct pairs, or all for 0. A large corpus is first thinned at random."""
        size = sum(file.stat().length for file in self.files if file.is_file())
        share = max(files.LARGE, BYTES_A_PAIR * count) / size if count and size else 1
        while len(found := self._lowest(count, share, seed)) < count and share < 1:
            self.counts.subtract(self.counts.copy())
            share *= 8
        return list(dict.fromkeys(map(_as_sentences, found)))

    def _lowest(self, count: int, share: float, seed: int) -> list[Pair]:
        """Chosen and ordered by content alone."""

        def ranked() -> Iterator[tuple[bytes, Pair]]:
            for key, pair in self._keyed(share, seed):
                yield hashlib.blake2b(f"{seed} {key}".encode(), digest_size=8).digest(), pair

        kept: list[tuple[bytes, Pair]] = []
        size = count or MOST_PAIRS + 1
        for more in windows(ranked(), size):
            kept = heapq.nsmallest(size, {*kept, *more})
            if len(kept) > MOST_PAIRS:
                raise UserError(
                    f"data.pairs holds over {MOST_PAIRS:,} pairs; sample fewer with "
                    "--config.data.max_pairs=30000, as the paper does"
                )
        return [pair for _, pair in kept]


def _as_sentences(pair: Pair) -> Pair:
    """Each side with a capital and a full stop, as in the questions."""
    sides = (detokenize(side).strip(" ,;:") for side in pair)
    return Pair(*(s[:1].upper() + s[1:] + ("" if ends_sentence(s) else ".") for s in sides))
