"""launch/slurm.sh against stand-ins for Slurm's commands, and which GPUs each task takes."""

import os
import shutil
import signal
import socket
import subprocess
import time

import pytest
from runs import ROOT, Process

from coins_jax.core.parallel import gpus

# As the manuals have it: scancel's --signal reaches a job's steps and not its batch shell, and
# srun ends with its tasks' status. The task takes a while to save.
STAND_INS = {
    "srun": """trap 'sleep 0.3; touch "$JOB/saved"; exit 143' TERM
printf '%s\\n' "$@" >"$JOB/arguments"; echo $$ >"$JOB/draft"; mv "$JOB/draft" "$JOB/step"
while [[ ! $STATUS ]]; do sleep 0.05; done; exit "$STATUS\"""",
    "scancel": '[[ $* == "--signal=TERM 7" ]] && kill "$(cat "$JOB/step")"',
    "scontrol": 'ls "$JOB/saved" && echo "$@" >"$JOB/scontrol"',
}


@pytest.fixture
def sbatch(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, text in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    spooled = shutil.copy(ROOT / "launch/slurm.sh", tmp_path / "slurm_script")

    def submit(**env):
        env |= {"JOB": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
        flags = "--redo=joint", "--workdir=a b"
        job = subprocess.Popen(
            [spooled, *flags], cwd=ROOT, env=os.environ | {"SLURM_JOB_ID": "7", "STATUS": ""} | env
        )
        while not (tmp_path / "step").exists():
            assert job.poll() is None or (tmp_path / "step").exists()
            time.sleep(0.01)
        return job, (tmp_path / "arguments").read_text().splitlines()

    return submit


def test_a_job_saves_and_is_queued_again_before_its_time_is_up(sbatch, tmp_path):
    assert "#SBATCH --signal=B:USR1@" in (ROOT / "launch/slurm.sh").read_text()
    job, arguments = sbatch()
    job.send_signal(signal.SIGUSR1)
    assert job.wait(30) == 143
    assert (tmp_path / "scontrol").read_text() == "requeue 7\n"
    assert arguments[1:] == ["launch/train.py", "--distributed", "--redo=joint", "--workdir=a b"]


def test_a_cancelled_job_saves_and_stays_cancelled(sbatch, tmp_path):
    job, _ = sbatch()
    for pid in (job.pid, int((tmp_path / "step").read_text())):
        os.kill(pid, signal.SIGTERM)
    assert job.wait(30) == 143
    assert (tmp_path / "saved").exists()
    assert not (tmp_path / "scontrol").exists()


@pytest.mark.parametrize("status", [0, 1])
def test_a_restart_does_not_redo_and_ends_as_train_does(sbatch, status):
    job, arguments = sbatch(SLURM_RESTART_COUNT="1", STATUS=str(status))
    assert (job.wait(30), arguments[3:]) == (status, ["--workdir=a b"])


A, B = ["a0", "a1", "a2", "a3"], ["b0", "b1", "b2", "b3"]
EACH = [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("views", "shares"),
    [
        pytest.param([[A, A], [B, B]], [[0, 1, 2, 3]] * 2, id="a task a node"),
        pytest.param([[A, A]] * 4 + [[B, B]] * 4, EACH * 2, id="a task a GPU"),
        pytest.param([[A, A], [B, B]] * 2, [[0, 1]] * 2 + [[2, 3]] * 2, id="dealt in turn"),
        pytest.param([[[name], ["0"]] for name in A], [[0]] * 4, id="gpus-per-task with cgroups"),
        pytest.param([[A, [name]] for name in "0123"], [[0]] * 4, id="gpus-per-task without"),
        pytest.param([[[], []]] * 2, [None] * 2, id="no GPUs"),
    ],
)
def test_each_gpu_goes_to_one_process(views, shares):
    assert [gpus.share(views, index) for index in range(len(views))] == shares


CONNECT = """
import sys, jax
from coins_jax.core.parallel import hosts
hosts.connect(sys.argv[1], 2, int(sys.argv[2]))
print("takes", jax.config.values["jax_cuda_visible_devices"])
"""


@pytest.mark.parametrize(
    ("shown", "status", "said"),
    [("4,5,6,7", 0, ["takes 0,1", "takes 2,3"]), ("4", 1, ["1 is left without a GPU"] * 2)],
)
def test_two_processes_share_out_the_gpus_that_both_see(tmp_path, shown, status, said):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nseq -f GPU-%g 8")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": shown}
    # Not plain "cpu", under which no GPU is shared out, nor nothing, under which JAX seeks a TPU.
    env["JAX_PLATFORMS"] = "cuda,cpu"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with (
        Process("-c", CONNECT, address, 0, env=env) as first,
        Process("-c", CONNECT, address, 1, env=env) as second,
    ):
        for process, text in zip((first, second), said, strict=True):
            assert text in process.ends_with(status)
