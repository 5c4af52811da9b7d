"""launch/tpu_pod.sh against a stand-in for gcloud whose two workers are local folders."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from runs import ROOT

TRAIN = ["--config=coins", "--workdir=gs://bucket/run", "--config.model=a b; $(touch hacked)'"]
SPOT = "--accelerator_type=v5litepod-16", "--version=v"
# As gcloud's reference has it: a request passes through its states, a preempted one ends as
# SUSPENDED and must be deleted, ssh repeats a command whose connection drops, and any fault is
# exit status 1.
GCLOUD = """
import os, pathlib, shutil, subprocess, sys
cloud = pathlib.Path(os.environ["CLOUD"])
group, verb, *rest = sys.argv[3:]
read = lambda name: (cloud / name).read_text().split()
write = lambda name, *words: (cloud / name).write_text(" ".join(words))
with open(cloud / "calls", "a") as calls:
    print(f"{group}:{verb}", file=calls)
if verb == "list":
    now, *later = read("request") or [""]
    if group == "tpu-vm":
        print(*(["READY"] if now == "ACTIVE" else read("node")))
    else:
        print(now)
        write("request", *(later or [now]))
elif verb == "create":
    assert "--node-id=pod" in rest and "--spot" in rest and "--runtime-version=v" in rest
    if read("request") or "--accelerator-type=v5litepod-16" not in rest:
        sys.exit("ERROR: INVALID_ARGUMENT")
    write("request", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", *read("ends_as"))
elif verb == "delete":
    assert read("request") in (["SUSPENDED"], ["FAILED"], [])
    write("request"), write("node")
elif read("request") != ["ACTIVE"] and read("node") != ["READY"]:
    sys.exit("ERROR: the TPU is not ready")
else:
    drops, *later = read("drops") or ["0"]
    write("drops", *later)
    for home in sorted(cloud.glob("worker*")):
        for _ in range(1 + int(drops)):
            if verb == "scp":
                [shutil.copy(name, home) for name in rest[:2]]
            else:
                shell = ["bash", "-c", rest[2].removeprefix("--command=")]
                subprocess.run(shell, cwd=home, env=os.environ | {"HOME": str(home)}, check=True)
    sys.exit(verb == "ssh" and drops == "9" and " poll " in rest[2])
"""
# Ends each run as the next of `statuses` says. Worker 1 notices when worker 0 is preempted.
PYTHON = """
import json, os, pathlib, sys, time
home, cloud = pathlib.Path.home(), pathlib.Path(os.environ["CLOUD"])
with open(home / "runs", "a") as runs:
    print(json.dumps(sys.argv[1:]), file=runs)
status = (cloud / "statuses").read_text().split()[len((home / "runs").read_text().splitlines()) - 1]
if status != "early":
    print("To run in bfloat16 on tpu", flush=True)
time.sleep(0.5)
if status == "preempted" and home.name == "worker1":
    (cloud / "node").write_text("PREEMPTED")
    (cloud / "request").write_text("SUSPENDING SUSPENDED")
print("error: no such file" if status == "1" else "")
sys.exit({"preempted": 1, "early": 143}.get(status) or int(status))
"""


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable} -IS\n{text}")
    path.chmod(0o755)


@pytest.fixture
def pod(tmp_path):
    cloud, tree = tmp_path / "cloud", tmp_path / "tree"
    program(cloud / "gcloud", GCLOUD)
    for worker in ("worker0", "worker1"):
        program(cloud / worker / ".coins-jax/venv/bin/python", PYTHON)
        program(cloud / worker / ".coins-jax/tools/bin/uv", "")
    shutil.copytree(ROOT / "launch", tree / "launch")
    for name in ("new file.py", "deleted.py", "secret", ".gitignore"):
        (tree / name).write_text("secret")
    subprocess.run(
        "git init -q && git add deleted.py && rm deleted.py", shell=True, cwd=tree, check=True
    )

    def launch(*options, train=TRAIN, **facts):
        usual = dict.fromkeys(("statuses", "node", "request", "drops", "calls"), "")
        for name, text in (usual | {"ends_as": "ACTIVE"} | facts).items():
            (cloud / name).write_text(text)
        command = [tree / "launch/tpu_pod.sh", "--tpu=pod", "--zone=z", "--pause=0", *options, "--"]
        env = os.environ | {"CLOUD": str(cloud), "PATH": f"{cloud}:{os.environ['PATH']}"}
        done = subprocess.run(
            [*command, *train], env=env, capture_output=True, text=True, timeout=120
        )
        calls = (cloud / "calls").read_text().split()
        done.changes = [call for call in calls if call.endswith(("create", "delete"))]
        done.runs = [
            [json.loads(line)[2:] for line in path.read_text().splitlines()]
            for path in sorted(cloud.glob("worker*/runs"))
        ]
        return done

    launch.cloud = cloud
    return launch


def test_the_run_outlives_stops_and_a_preemption_and_redoes_once(pod):
    redo = ["--redo", "joint", *TRAIN]
    done = pod(*SPOT, statuses="early 143 preempted 0", train=redo)
    assert done.returncode == 0, done.stderr
    assert done.changes == [f"queued-resources:{verb}" for verb in ("create", "delete", "create")]
    # The first run was stopped before it had cleared anything.
    assert done.runs == [[redo, redo, TRAIN, TRAIN]] * 2
    assert "To run in" in (ROOT / "coins_jax/core/workflow/pipeline.py").read_text()
    shipped = sorted(os.listdir(pod.cloud / "worker0/.coins-jax/tree"))
    assert shipped == [".gitignore", "launch", "new file.py"]


def test_repeated_commands_and_lost_connections_start_one_run(pod):
    done = pod(node="READY", statuses="0", drops="0 3 9 1")
    assert done.returncode == 0, done.stderr
    assert done.runs == [[TRAIN]] * 2
    assert done.stdout.count("To run in") == 2


def test_a_users_error_is_shown_and_not_retried(pod):
    done = pod(node="READY", statuses="1 0")
    assert (done.returncode, done.runs) == (1, [[TRAIN]] * 2)
    assert "error: no such file" in done.stdout


def test_restarts_are_bounded(pod):
    done = pod("--restarts=1", node="READY", statuses="143 143 0")
    assert (done.returncode, len(done.runs[0])) == (1, 2)


@pytest.mark.parametrize(
    ("options", "facts", "message", "requests"),
    [
        ((), {"train": ["--workdir=runs/a"]}, "add --workdir=gs://", 0),
        ((), {}, "no running TPU pod in z", 0),
        ((), {"node": "PREEMPTED"}, "no running TPU pod in z", 0),
        (("--accelerator_type=v9", "--version=v"), {}, "cannot be requested", 1),
        (SPOT, {"ends_as": "FAILED"}, "the request has failed", 1),
    ],
)
def test_what_cannot_come_right_is_not_waited_for(pod, options, facts, message, requests):
    done = pod(*options, **facts)
    assert (done.returncode, len(done.changes)) == (1, requests)
    assert message in done.stderr


def test_a_dry_run_prints_and_calls_nothing(pod):
    done = pod("--dry_run", *SPOT)
    assert [line.split()[4] for line in done.stdout.splitlines()] == ["create", "scp", "ssh", "ssh"]
    assert not (pod.cloud / "calls").read_text()
