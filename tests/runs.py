"""Runs of the launcher as processes of their own, and what they leave."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

ROOT = Path(__file__).parents[1]
STAGES = {
    "coins": ["annotator", "silver", "joint", "generation", "metrics"],
    "erec": ["events", "graph", "embeddings", "pretraining", "fine_tuning", "evaluation"],
}


class Process(subprocess.Popen):
    """Ended, if need be, when its `with` block is left."""

    def __init__(self, *arguments, env=()):
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command, env = [sys.executable, *map(str, arguments)], os.environ | dict(env)
        super().__init__(command, cwd=ROOT, env=env, stdout=self.log, stderr=self.log)

    def __exit__(self, *_):
        self.kill()
        self.wait()
        self.log.close()

    @property
    def output(self):
        return Path(self.log.name).read_text(errors="replace")

    def until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert self.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.01)

    def ends_with(self, status):
        assert self.wait(600) == status, self.output
        return self.output


def train_flags(system, workdir):
    config = f"--config=configs/{system}.py:tiny"
    return ["launch/train.py", config, "--config.dtype=float32", f"--workdir={workdir}"]


def read(path):
    text = path.read_text()
    return list(map(json.loads, text.splitlines())) if path.suffix == ".jsonl" else json.loads(text)


def listing(folder):
    return {Path(root, name) for root, _, names in os.walk(folder) for name in names}


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def largest_file(folder):
    return max(listing(folder), key=os.path.getsize)


def arrays(workdir):
    """Every stage's final parameters and event vectors."""
    found = {}
    for tree in sorted(workdir.glob("*/best/*/tree")):
        with ocp.PyTreeCheckpointer() as checkpointer:
            shapes = checkpointer.metadata(tree).item_metadata.tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
            found[str(tree.relative_to(workdir))] = checkpointer.restore(
                tree, restore_args=as_numpy
            )
    with (
        contextlib.suppress(FileNotFoundError),
        np.load(workdir / "embeddings/vectors.npz") as file,
    ):
        found["vectors"] = file["vectors"]
    assert len(found) >= 2
    return found


def tiny(system, workdir, *flags):
    """The flags with which a command continues the `tiny_run`."""
    config = f"--config={system}:tiny", "--config.dtype=float32"
    return system, "train", *config, f"--workdir={workdir}", *flags


def contents(folder):
    return {path: path.read_bytes() for path in listing(folder)}
