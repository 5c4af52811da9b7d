"""launch/tpu_pod.sh against a stand-in for gcloud whose one worker is a local folder."""

import json
import os
import shutil
import subprocess

import pytest
from runs import ROOT

TRAIN = ["--config=coins", "--workdir=gs://bucket/run", "--config.model=a b; $(touch hacked)'"]
GCLOUD = """#!/usr/bin/env bash
echo "$4" >>"$HOME/calls"
case $4 in
  list) cat "$HOME/state" ;;
  create) echo READY >"$HOME/state" ;;
  delete) : >"$HOME/state" ;;
  scp) cp "$5" "$HOME" ;;
  ssh) cd && exec bash -c "${7#--command=}" ;;
esac
"""
# Ends each run with the next line of `statuses`. 255 is a preemption.
PYTHON = """#!/usr/bin/env python3
import json, pathlib, sys
home = pathlib.Path.home()
status, *later = (home / "statuses").read_text().split()
(home / "statuses").write_text(" ".join(later))
(home / "arguments").write_text(json.dumps(sys.argv[1:]))
if status == "255":
    (home / "state").write_text("PREEMPTED")
sys.exit(int(status))
"""


@pytest.fixture
def pod(tmp_path):
    home, tree = tmp_path / "home", tmp_path / "tree"
    programs = {"gcloud": GCLOUD, ".coins-jax/venv/bin/python": PYTHON}
    for name, text in (programs | {".coins-jax/tools/bin/uv": "#!/bin/sh"}).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
        (home / name).chmod(0o755)
    shutil.copytree(ROOT / "launch", tree / "launch")
    for name in ("new file.py", "deleted.py", "secret", ".gitignore"):
        (tree / name).write_text("secret")
    subprocess.run(
        "git init -q && git add deleted.py && rm deleted.py", shell=True, cwd=tree, check=True
    )

    def launch(*options, statuses="", state="READY", train=TRAIN):
        (home / "statuses").write_text(statuses)
        (home / "state").write_text(state)
        (home / "calls").write_text("")
        command = [tree / "launch/tpu_pod.sh", "--tpu=pod", "--zone=z", "--pause=0", *options, "--"]
        env = os.environ | {"HOME": str(home), "PATH": f"{home}:{os.environ['PATH']}"}
        done = subprocess.run(
            [*command, *train], env=env, capture_output=True, text=True, timeout=60
        )
        return done, [call for call in (home / "calls").read_text().split() if call != "list"]

    return launch, home


def test_the_tree_is_shipped_and_the_run_outlives_a_stop_and_a_preemption(pod):
    launch, home = pod
    done, calls = launch(
        "--accelerator_type=v4-32",
        "--version=v",
        statuses="143 255 0",
        train=["--redo=joint", *TRAIN],
    )
    assert done.returncode == 0, done.stderr
    once = ["scp", "ssh", "ssh"]
    assert calls == [*once, *once, "delete", "create", *once]
    assert json.loads((home / "arguments").read_text()) == [
        "launch/train.py",
        "--distributed",
        *TRAIN,
    ]
    assert sorted(os.listdir(home / ".coins-jax/tree")) == [".gitignore", "launch", "new file.py"]


def test_a_users_error_is_not_retried_and_restarts_are_bounded(pod):
    done, calls = pod[0](statuses="1 0")
    assert (done.returncode, len(calls)) == (1, 3)
    done, calls = pod[0]("--restarts=1", statuses="143 143 0")
    assert (done.returncode, len(calls)) == (1, 6)


def test_a_dry_run_prints_and_calls_nothing(pod):
    launch, home = pod
    done, _ = launch("--dry_run", "--accelerator_type=v4-32", "--version=v")
    assert [line.split()[4] for line in done.stdout.splitlines()] == ["create", "scp", "ssh", "ssh"]
    assert not (home / "calls").read_text()


def test_a_local_workdir_or_an_absent_tpu_is_refused(pod):
    assert "add --workdir=gs://" in pod[0](train=["--workdir=runs/a"])[0].stderr
    assert "there is no TPU pod in z" in pod[0](state="")[0].stderr
