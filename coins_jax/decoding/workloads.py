"""What decoding asks of a device: the batch that fits its memory, and the load for a plan."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from coins_jax.core.errors import out_of_memory
from coins_jax.core.nn.work import Work
from coins_jax.core.parallel import mesh
from coins_jax.core.parallel.loads import Load
from coins_jax.core.training.batching import round_up, sorted_batches
from coins_jax.decoding import cache
from coins_jax.decoding.storage import in_tiles
from coins_jax.models.backbone import BackboneConfig

# Stories a device: enough to keep a CPU busy, and as many as an accelerator gains from.
ON_A_CPU, MOST = 16, 512
# The least width of an array of prompts.
PROMPT = 128
# The share of a device's memory that is planned for. The compiler needs the rest.
ROOM = 0.7
# How often a step's logits are held at once, and how often they pass through memory.
LOGITS_HELD, LOGITS_MOVED = 3, 5
REMEDY = "lower --config.decode_batch_size (for other commands than train, --batch_size)"
within_memory = out_of_memory("decoding", REMEDY)


class Workload(NamedTuple):
    """One search for one item, of `rows` prompts with so many `tokens` in arrays of `width`."""

    rows: int
    tokens: int
    width: int
    beam: int
    limit: int


def _entry_bytes(config: BackboneConfig) -> int:
    size = np.dtype(config.cache_dtype).itemsize
    return 2 * config.layers * math.prod(config.cache_shape) * size


def _parameters(config: BackboneConfig) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(config.shapes))


def memory(config: BackboneConfig, searches: Sequence[Workload], items: int) -> dict[str, float]:
    """Bytes on a device that decodes so many `items` together. Their searches take turns."""

    def of(search: Workload) -> dict[str, float]:
        rows, _, width, beam, limit = search
        logits = LOGITS_HELD * beam * config.table_rows
        prompts = cache.DENSE_CHUNK * 4 * config.inner_width
        return {
            "cache": items * rows * cache.capacity(config, width, beam, limit) * entry,
            "activations": items * rows * 4 * max(logits, prompts),
        }

    entry = _entry_bytes(config)
    # COINS's three models or one base, ready to decode, and one in float32 as it is read.
    each = (1 if config.rank else 3) * np.dtype(config.dtype).itemsize + 4
    largest = max(map(of, searches), key=lambda needs: sum(needs.values()))
    return {"parameters": each * _parameters(config), **largest}


def items_a_device(config: BackboneConfig, searches: Sequence[Workload], most: int) -> int:
    while most > 1 and sum(memory(config, searches, most).values()) > ROOM * mesh.device_memory():
        most //= 2
    return most


class Batches(NamedTuple):
    """Chooses how many items are decoded together."""

    config: BackboneConfig
    # `decode_batch_size`.
    stories: int

    def per_device(self, searches: Sequence[Workload], items_a_story: int = 1) -> int:
        if self.stories or in_tiles():
            # A cache of half the size goes with faster products, which need more rows.
            usual = ON_A_CPU * (1 if self.config.cache_dtype == "float32" else 2)
            return items_a_story * (self.stories or usual)
        return items_a_device(self.config, searches, items_a_story * MOST)

    def per_host(self, searches: Sequence[Workload], items_a_story: int = 1) -> int:
        return jax.local_device_count() * self.per_device(searches, items_a_story)

    def load[Size: (int, tuple[int, ...])](
        self,
        sizes: Sequence[Size],
        searches: Callable[[Size], Sequence[Workload]],
        devices: int,
        items_a_story: int = 1,
    ) -> Load:
        """For items of these `sizes`. In a large batch some row nearly always reaches the limit."""
        config, largest = self.config, searches(np.max(sizes, axis=0).tolist())
        most = devices * self.per_device(largest, items_a_story)
        rows, batches = sorted_batches(sizes, lambda size: size, most)
        own = math.ceil(rows / devices)
        real = run = written = steps = reads = 0
        for batch in batches:
            for each in (search for index in batch for search in searches(sizes[index])):
                real += each.rows * (each.tokens + each.beam * (each.limit + 1))
            for count, tokens, _, beam, limit in searches(sizes[batch[-1]]):
                prompt, new = round_up(tokens, cache.DENSE_CHUNK), beam * (limit + 1)
                run, written = run + own * count * (prompt + new), written + own * count * new
                steps += limit + 1 + prompt // cache.DENSE_CHUNK
                reads += own * count * (limit + 1) * (tokens + new // 2)
        weights = _parameters(config) * np.dtype(config.dtype).itemsize
        logits = LOGITS_MOVED * 4 * config.table_rows
        return Load(
            memory=memory(config, largest, own),
            remedy=REMEDY,
            padding=0 if in_tiles() else 1 - real / (run * devices),
            flops=Work(run, written).forward_flops(config.shapes),
            traffic=steps * weights + reads * _entry_bytes(config) + written * logits,
            layers=steps * config.layers,
            facts={"batches": f"{len(batches):,} of {own:,} a device, for {len(sizes):,} in all"},
        )
