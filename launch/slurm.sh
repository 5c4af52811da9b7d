#!/usr/bin/env bash
# Runs launch/train.py on all tasks of a job, and queues the job again before its time is up.
# From the repository's root: sbatch --nodes=2 --gpus-per-node=8 launch/slurm.sh TRAIN_FLAG ...
#SBATCH --job-name=coins-jax
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

# Slurm runs a copy of this script, so its own folder tells nothing.
if [[ ! ${SLURM_JOB_ID:-} || ! -f launch/train.py ]]; then
  echo "error: submit this script with sbatch, from the repository's root" >&2
  exit 1
fi
. launch/flags.sh
flags=("$@")
if ((${SLURM_RESTART_COUNT:-0})); then drop_redo; fi

# scancel signals the tasks and not this shell. They save, and exit with status 143.
out_of_time=''
trap 'out_of_time=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# A preemption or a user's scancel reaches the tasks too. The job must last until they have saved.
trap : TERM

srun python launch/train.py --distributed "${flags[@]}" &
step=$!
# A signal ends `wait` early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?
if [[ $out_of_time ]] && ((status == 143)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
