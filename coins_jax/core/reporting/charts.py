"""A stage's TensorBoard logs as the coordinates of line charts."""

import collections
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from etils.epath import Path

from coins_jax.core.io import files
from coins_jax.core.workflow.stages import LOGS

MOST_POINTS = 200
Series = dict[int, float]


class Chart(NamedTuple):
    title: str
    steps: int
    low: float
    high: float
    # Points by the name of their line, in per cent of the chart from its top left.
    lines: dict[str, list[tuple[float, float]]]


def _records(data: bytes) -> Iterator[bytes]:
    """Each is framed by its length and two checksums. A killed run may leave half of one."""
    start = 12
    while start <= len(data):
        end = start + struct.unpack_from("<Q", data, start - 12)[0]
        if end <= len(data):
            yield data[start:end]
        start = end + 16


def read_scalars(logs: Path) -> dict[str, Series]:
    # Late, because tensorboardX imports PyTorch if it is there.
    from tensorboardX.proto.event_pb2 import Event

    found: dict[str, Series] = collections.defaultdict(dict)
    for file in files.children(logs):
        for event in map(Event.FromString, _records(file.read_bytes())):
            for value in event.summary.value:
                found[value.tag][event.step] = value.simple_value
    return found


def _thinned(series: Series) -> np.ndarray:
    """Means of neighbouring steps, as rows of step and value."""
    points = np.array([each for each in sorted(series.items()) if np.isfinite(each[1])])
    return np.array(
        [part.mean(0) for part in np.array_split(points, min(MOST_POINTS, len(points)))]
    )


def charts(stage: Path) -> Iterator[Chart]:
    """One for each model and measure, with its train and its dev line."""
    by_measure: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for tag, series in read_scalars(stage / LOGS).items():
        split, _, measure = tag.partition("/")
        if split in ("train", "dev"):
            by_measure[measure.removeprefix("model_")][split] = _thinned(series)
    for measure, lines in by_measure.items():
        points = np.concatenate([*lines.values()])
        (_, low), (steps, high) = points.min(0), points.max(0)
        scaled = {
            split: [(100 * x / steps, 100 * (high - y) / (high - low or 1)) for x, y in line]
            for split, line in lines.items()
        }
        title = f"{stage.name}: {measure.removeprefix(f'{stage.name}_')}".replace("_", " ")
        yield Chart(title, round(steps), low, high, scaled)
