"""Two processes on loopback, with two devices each, against one process."""

import contextlib
import json
import re
import socket

import bucket
import jax
import numpy as np
import pytest
from runs import ROOT, Process, arrays, read, train_flags

from coins_jax.cli import main


@contextlib.contextmanager
def two_hosts(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num_processes=2"]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Process(*arguments, *flags, f"--process_id={n}", env={"JAX_NUM_CPU_DEVICES": "2"})
            )
            for n in range(2)
        ]


def assert_close(workdir, reference, predictions=None):
    def close(got, want):
        # Adam magnifies rounding in gradients that are zero in theory, such as the keys' bias's.
        assert abs(got - want).max() < 1e-2
        assert np.median(abs(got - want)) < 1e-4

    jax.tree.map(close, arrays(workdir), arrays(reference))
    got, want = (
        read(workdir / "predictions.jsonl"),
        predictions or read(reference / "predictions.jsonl"),
    )
    for mine, theirs in zip(got, want, strict=True):
        assert mine.pop("scores", []) == pytest.approx(theirs.pop("scores", []), abs=1e-5)
        assert mine == theirs
    got, want = (read(folder / "results.json")["test"] for folder in (workdir, reference))
    assert got == pytest.approx(want, rel=1e-4)


def test_coins_in_a_bucket_stops_on_one_hosts_sigterm_and_continues(tiny_run, tmp_path, command):
    reference = tiny_run("coins").workdir
    flags = ["tests/bucket.py", *train_flags("coins", "gs://bucket/run")]
    # Batches of 6 leave the 8 test stories a remainder, which the second host takes.
    flags += ["--config.mesh.fsdp=2", "--config.mesh.tensor=2", "--config.decode_batch_size=3"]
    with bucket.serve() as server:
        for name in ("train", "dev", "test", "rules"):
            server.objects[f"{name}.csv"] = (ROOT / f"coins_jax/sample/{name}.csv").read_bytes(), 1
            flags.append(f"--config.data.{name.replace('rules', 'glucose')}=gs://bucket/{name}.csv")
        with two_hosts(*flags) as (leader, other):
            leader.until(lambda: "run/annotator/best/8/checksums.json" in server.objects)
            other.terminate()
            other.ends_with(143)
            step = re.search(r"saved at step (\d+)", leader.ends_with(143))[1]
        for host in range(2):
            shards = f"run/annotator/latest/{step}/tree/ocdbt.process_{host}/"
            assert any(name.startswith(shards) for name in server.objects)
        with two_hosts(*flags) as (leader, other):
            assert f"going on from step {step}" in leader.ends_with(0)
            assert "bleu1" not in other.ends_with(0)
    assert "run/.lock" not in server.objects
    for name, (content, _) in server.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    # Rounding in training tips the tiny model's near ties, so these weights decode again here.
    again = command(
        "coins", "complete", f"--model={tmp_path}/run", f"--input={reference}/test.jsonl"
    )
    assert_close(tmp_path / "run", reference, [*map(json.loads, again.splitlines())])
    assert read(tmp_path / "run/silver/rules.jsonl") == read(reference / "silver/rules.jsonl")


@pytest.mark.parametrize("killed", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_erec_on_two_hosts_and_on_another_mesh_after_a_kill(tiny_run, tmp_path, killed):
    reference, flags = tiny_run("erec").workdir, train_flags("erec", tmp_path)
    if killed is not None:
        with two_hosts(*flags, "--config.checkpoint_minutes=0", "--config.mesh.fsdp=4") as both:
            both[0].until((tmp_path / "pretraining/latest/2/checksums.json").exists)
            both[killed].kill()
            # The other notices, and does not hang.
            assert both[1 - killed].wait(300)
    with two_hosts(*flags, "--config.mesh.tensor=2", "--config.remat=true") as (leader, other):
        assert ("pretraining: going on from step" in leader.ends_with(0)) == (killed is not None)
        other.ends_with(0)
    assert_close(tmp_path, reference)


@pytest.mark.slow
@pytest.mark.parametrize("system", ["coins", "erec"])
def test_the_self_check_passes_on_two_hosts(tmp_path, system):
    program = f"import sys, {system}_jax.cli; sys.exit({system}_jax.cli.main())"
    with two_hosts("-c", program, "selfcheck", f"--workdir={tmp_path}") as (leader, other):
        assert leader.ends_with(0).count("passed   sharding") == 3
        other.ends_with(0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--process_id=1"], "need --coordinator"),
        (["--coordinator=127.0.0.1", "--num_processes=2", "--process_id=0"], "give HOST:PORT"),
        (["--devices=8"], "for --dry_run only"),
    ],
)
def test_incomplete_flags_are_refused(flags, message, capsys):
    assert main(["train", "--config=coins:tiny", *flags]) == 1
    assert message in capsys.readouterr().err
