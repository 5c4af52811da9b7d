"""Long work in batches, shared out among the hosts, each batch's result kept in a small file."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.parallel import hosts
from coins_jax.core.progress import progress
from coins_jax.core.training.batching import sorted_batches, windows

logger = logging.getLogger(__name__)


def read(folder: Path) -> Iterator[tuple[int, Any]]:
    """The number and the result of each intact shard."""
    paths = (path for path in files.children(folder) if path.suffix == ".json")
    with ThreadPoolExecutor(16) as threads:
        for window in windows(paths, 64):
            for path, result in zip(
                window, threads.map(files.read_with_checksum, window), strict=True
            ):
                if result is None:
                    logger.warning("%s is damaged and is passed over.", path)
                else:
                    yield int(path.stem), result


def fill[Item](
    folder: Path, work: Callable[[Item], Any], batches: Iterable[tuple[int, Item]]
) -> None:
    """Saves the result for each numbered batch. Every host must list the same batches."""

    def do_share() -> None:
        for turn, (number, batch) in enumerate(batches):
            if hosts.is_mine(turn):
                hosts.stop_if_told()
                files.write_with_checksum(folder / f"{number:09}.json", work(batch))

    # Also keeps a quick host from writing while a slow one still reads what was there.
    hosts.on_leader(lambda: folder.mkdir(parents=True, exist_ok=True))
    hosts.each(do_share)


def require_all(folder: Path, found: int, wanted: int) -> None:
    if found != wanted:
        raise UserError(f"{folder} has lost some of its files; run the same command again")


def map_items[Item, Result](
    work: Callable[[Sequence[Item], int], Sequence[Result]],
    items: Sequence[Item],
    folder: Path,
    *,
    size: Callable[[Item], Any],
    batch_size: int,
    unit: str,
) -> list[Result]:
    """As `batching.map_in_batches`, on all hosts, going on from the results in `folder`."""

    def finished() -> dict[int, Result]:
        return {index: result for _, shard in read(folder) for index, result in shard}

    done = finished()
    rows, batches = sorted_batches(items, size, batch_size, done, hosts.count())
    with progress(folder.name, len(items), unit, done=len(done)) as bar:

        def shard(indices: Sequence[int]) -> list[tuple[int, Result]]:
            results = work([items[index] for index in indices], rows)
            bar.update(min(len(indices) * hosts.count(), len(items) - bar.n))
            return list(zip(indices, results, strict=True))

        fill(folder, shard, ((indices[0], indices) for indices in batches))
    done = finished()
    hosts.each(lambda: require_all(folder, len(done), len(items)))
    return [done[index] for index in range(len(items))]
