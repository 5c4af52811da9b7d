"""Which of a node's GPUs each process of a run takes."""

import os
import shutil
import subprocess
from collections.abc import Sequence

import numpy as np

# The GPUs that a process may open, and those of them that CUDA shows it.
View = list[list[str]]


def view() -> View:
    """Without starting CUDA, which would claim them all."""
    if not shutil.which("nvidia-smi"):
        return [[], []]
    command = "nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"
    listed = subprocess.run(command, capture_output=True, text=True, check=False)
    allowed = [] if listed.returncode else listed.stdout.split()
    shown = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(allowed))
    return [allowed, [name for name in shown.split(",") if name and allowed]]


def share(views: Sequence[View], index: int) -> list[int] | None:
    """Processes with the same view divide it up. None if this one sees no GPU.

    So a Slurm task may have been given a GPU of its own, or all of its node's.
    """
    if not (count := len(views[index][1])):
        return None
    sharers = [other for other, theirs in enumerate(views) if theirs == views[index]]
    return np.array_split(np.arange(count), len(sharers))[sharers.index(index)].tolist()
