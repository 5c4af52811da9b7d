#!/usr/bin/env bash
# Ships the working tree to every worker of a Cloud TPU, installs it, and keeps a run going there.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: launch/tpu_pod.sh --tpu=NAME --zone=ZONE [OPTION ...] -- TRAIN_FLAG ...

  --project=ID             default: gcloud's
  --accelerator_type=TYPE  with --version=RUNTIME: queue for a Spot TPU if there is none, and again
                           after a preemption. Otherwise the TPU must exist.
  --restarts=N             at most this many; default 100
  --pause=SECONDS          between looks at the TPU and the run; default 30
  --dry_run                print the gcloud commands and run none

TRAIN_FLAGs are those of launch/train.py, and need --workdir=gs://BUCKET/FOLDER.
TEXT
}

fail() {
  echo "error: $*" >&2
  exit 1
}

tpu='' zone='' project='' accelerator_type='' version='' restarts=100 pause=30 dry_run=''
while (($#)) && [[ $1 != -- ]]; do
  case $1 in
    --tpu=* | --zone=* | --project=* | --accelerator_type=* | --version=* | --restarts=* | --pause=*)
      name=${1%%=*}
      printf -v "${name#--}" %s "${1#*=}"
      ;;
    --dry_run) dry_run=yes ;;
    -h | --help) usage && exit ;;
    *) fail "unknown option $1; put the flags of train after --, and see --help" ;;
  esac
  shift
done
shift || true
[[ $tpu && $zone ]] || fail "give --tpu=NAME and --zone=ZONE; see --help"
[[ $restarts$pause =~ ^[0-9]+$ ]] || fail "give whole numbers as --restarts and --pause"
[[ ${accelerator_type:+set} == "${version:+set}" ]] || fail "give --accelerator_type with --version"
[[ " $* " =~ \ --workdir[=\ ]gs:// ]] ||
  fail "a preemption erases the workers' disks; add --workdir=gs://BUCKET/FOLDER after --"
[[ $dry_run ]] || command -v gcloud >/dev/null || fail "gcloud is not installed; install it"

tpus() {
  local command=(gcloud compute tpus "$@" "--zone=$zone" ${project:+"--project=$project"})
  if [[ $dry_run ]]; then
    printf '%q ' "${command[@]}" && echo
  else
    "${command[@]}"
  fi
}

on_workers() {
  tpus tpu-vm ssh "$tpu" --worker=all "--command=bash tpu_worker.sh$(printf ' %q' "$@")"
}

# Tracked and new files as they are now, less those that git ignores.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$(dirname "$0")/.."
git ls-files -z --cached --others --exclude-standard | while IFS= read -r -d '' file; do
  if [[ -e $file ]]; then printf '%s\0' "$file"; fi
done | tar --null --files-from=- -czf "$scratch/coins-jax.tar.gz"

. launch/flags.sh
flags=("$@")

# The state of the TPU or of the request for it; nothing if there is none. A network may be away.
state_of() {
  for _ in {1..20}; do
    tpus "$1" list "--filter=name~/$tpu\$" "--format=value($2)" && return
    sleep "$pause"
  done
  fail "gcloud cannot list TPUs; see its message above. Any run that has started goes on."
}

request() {
  tpus queued-resources create "$tpu" "--node-id=$tpu" "--accelerator-type=$accelerator_type" \
    "--runtime-version=$version" --spot || fail "the TPU cannot be requested; see the message above"
  requested=yes
}

make_ready() {
  local node queued
  while node=$(state_of tpu-vm state) || exit; [[ $node != READY ]]; do
    queued=$(state_of queued-resources state.state) || exit
    # A preempted TPU never comes back, and its request has to be deleted and made anew.
    if [[ $queued == FAILED && $requested ]]; then
      fail "the request has failed; see gcloud compute tpus queued-resources describe $tpu"
    elif [[ $queued =~ ^(|SUSPENDED|FAILED)$ && $node =~ ^(|PREEMPTED|TERMINATED|STOPPED)$ ]]; then
      [[ $accelerator_type && $node != STOPPED ]] ||
        fail "there is no running TPU $tpu in $zone; start one, or give --accelerator_type and --version"
      if [[ $queued ]]; then
        tpus queued-resources delete "$tpu" --force --quiet || fail "cannot delete the old request"
      elif [[ $node ]]; then
        tpus tpu-vm delete "$tpu" --quiet || fail "cannot delete the preempted TPU"
      fi
      request
    else
      echo "$tpu is ${queued:-$node}; looking again in $pause s" >&2
      sleep "$pause"
    fi
  done
}

start() {
  tpus tpu-vm scp "$scratch/coins-jax.tar.gz" launch/tpu_worker.sh "$tpu:" --worker=all &&
    on_workers start "$run" "${flags[@]}"
}

is_healthy() {
  local node
  node=$(state_of tpu-vm state) || exit
  [[ $node == READY ]]
}

# Shows the run's log until it ends, and sets `outcome`. gcloud's own status says nothing of train.
follow() {
  local output states misses=0
  while sleep "$pause"; do
    if output=$(on_workers poll "$run" 2>"$scratch/errors"); then misses=0; else ((++misses)); fi
    grep -v -e '^coins-jax-state ' -e '^$' <<<"$output" || true
    # train says this once it has cleared the stages to redo.
    if [[ $output == *'To run in '* ]]; then drop_redo; fi
    states=" $(sed -n 's/^coins-jax-state //p' <<<"$output" | tr '\n' ' ')"
    if ((misses)); then
      is_healthy || return 0
      ((misses < 100)) || fail "$(cat "$scratch/errors") The run goes on; start this command again."
    elif [[ $states =~ ^(\ 0)+\ $ ]]; then
      outcome=finished && return
    elif [[ $states == *' 1 '* ]]; then
      # Status 1 is a message from train, unless another worker was preempted, which shows late.
      sleep "$pause"
      if is_healthy; then outcome=failed; fi
      return
    elif [[ ! $states =~ ^(\ (0|running))*\ $ ]]; then
      return
    fi
  done
}

launch=$(date +%s)-$$ requested=''
if [[ $dry_run ]]; then
  run=$launch
  if [[ $accelerator_type ]]; then request; fi
  start && on_workers poll "$run"
  exit
fi
trap 'echo "the run goes on; the same command, less any --redo, takes it over" >&2; exit 130' INT
for ((try = 0; try <= restarts; try++)); do
  make_ready
  run=$launch-$try
  outcome=interrupted
  if start; then follow; else sleep "$pause"; fi
  case $outcome in
    finished) exit ;;
    failed) fail "the run failed on a healthy TPU; see its message above" ;;
  esac
  echo "the run was interrupted" >&2
done
fail "gave up after $restarts restart(s); the same command goes on from the last checkpoint"
