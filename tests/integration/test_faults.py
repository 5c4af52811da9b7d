"""Whole runs that are killed, stopped or damaged end as an undisturbed one does."""

import shutil
import signal
import time

import jax
import numpy as np
import pytest
from runs import STAGES, Process, arrays, flip_a_byte, largest_file, listing, read, train_flags

from coins_jax.cli import main
from coins_jax.core.workflow import stages

# So that kills land inside saves.
RESTLESS = "--config.checkpoint_minutes=0"
# About how many changes to a stage's files can be told apart.
CHANGES = {"annotator": 40, "joint": 20, "pretraining": 15, "fine_tuning": 8, "silver": 3}


def assert_same(workdir, reference):
    jax.tree.map(np.testing.assert_array_equal, arrays(workdir), arrays(reference))
    for name in ("predictions.jsonl", "silver/rules.jsonl", "graph/edges.tsv"):
        assert not (reference / name).exists() or (
            (workdir / name).read_bytes() == (reference / name).read_bytes()
        )
    assert read(workdir / "results.json")["test"] == read(reference / "results.json")["test"]
    left = [path for path in listing(workdir) if {"latest", "shards"} & {*path.parts}]
    assert not left + list(workdir.rglob("*.part"))


def kill_within(process, workdir, stage, rng):
    """SIGKILL at a random moment after the run has reached `stage`."""
    process.until(lambda: "To run in" in process.output and (workdir / stage).exists())

    def next_change():
        seen = listing(workdir / stage)
        process.until(
            lambda: listing(workdir / stage) != seen or stages.is_finished(workdir, stage)
        )

    for _ in range(rng.integers(CHANGES.get(stage, 1))):
        next_change()
    time.sleep(rng.uniform(0, 0.02))
    process.kill()
    process.ends_with(-signal.SIGKILL)


@pytest.mark.parametrize(
    ("system", "kills"),
    [
        ("erec", ["embeddings", "pretraining"]),
        pytest.param("coins", STAGES["coins"] * 4, marks=pytest.mark.slow),
        pytest.param("erec", STAGES["erec"] * 3 + STAGES["erec"][3:5], marks=pytest.mark.slow),
    ],
)
def test_killed_runs_end_bitwise_equal(tiny_run, tmp_path, system, kills):
    reference, rng = tiny_run(system).workdir, np.random.default_rng(0)
    flags = [*train_flags(system, tmp_path), RESTLESS]
    for stage in sorted(kills, key=STAGES[system].index):
        with Process(*flags) as process:
            kill_within(process, tmp_path, stage, rng)
        print("killed in", next(s for s in STAGES[system] if not stages.is_finished(tmp_path, s)))
    with Process(*flags[:-1]) as process:
        assert "continuing" in process.ends_with(0)
    assert_same(tmp_path, reference)


def test_coins_outlives_a_kill_a_stop_and_a_damaged_checkpoint(tiny_run, tmp_path, capsys):
    reference = tiny_run("coins").workdir
    workdir = shutil.copytree(reference, tmp_path / "run")
    flags = train_flags("coins", workdir)
    with Process(*flags, "--redo=silver") as process:
        process.until(lambda: list(workdir.glob("silver/shards/silver/*.json")))
    assert not stages.is_finished(workdir, "silver")
    with Process(*flags, RESTLESS) as process:
        process.until((workdir / "joint/latest/2/checksums.json").exists)
        assert main(["train", *flags[1:]]) == 1
        assert "is in use by a run" in capsys.readouterr().err
        process.terminate()
        output = process.ends_with(143)
    before, last = stages.numbered(workdir / "joint/latest")
    assert f"saved at step {last}" in output
    assert "Traceback" not in output

    flip_a_byte(largest_file(workdir / f"joint/latest/{last}"))
    assert main(["train", *flags[1:]]) == 0
    log = capsys.readouterr().err
    assert f"latest/{last} is half-written or damaged" in log
    assert f"going on from step {before}" in log
    assert_same(workdir, reference)

    flip_a_byte(largest_file(workdir / "joint/best"))
    assert main(["evaluate", f"--model={workdir}"]) == 1
    assert "is damaged; restore it from a copy" in capsys.readouterr().err
