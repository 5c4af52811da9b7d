#!/usr/bin/env bash
# Ships the working tree to every worker of a Cloud TPU, installs it, and keeps a run going there.
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: launch/tpu_pod.sh --tpu=NAME --zone=ZONE [OPTION ...] -- TRAIN_FLAG ...

  --project=ID             default: gcloud's
  --accelerator_type=TYPE  with --version=RUNTIME: create the TPU as a Spot VM if it is absent, and
                           delete and create it after a preemption. Otherwise wait for it to return.
  --restarts=N             at most this many; default 100
  --pause=SECONDS          between tries; default 60
  --dry_run                print the gcloud commands and run none

TRAIN_FLAGs are those of launch/train.py, and need --workdir=gs://BUCKET/FOLDER.
TEXT
}

fail() {
  echo "error: $*" >&2
  exit 1
}

tpu='' zone='' project='' accelerator_type='' version='' restarts=100 pause=60 dry_run=''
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

tpu_vm() {
  local command=(gcloud compute tpus tpu-vm "$@" "--zone=$zone" ${project:+"--project=$project"})
  if [[ $dry_run ]]; then
    printf '%q ' "${command[@]}" && echo
  else
    "${command[@]}"
  fi
}

on_workers() {
  tpu_vm ssh "$tpu" --worker=all "--command=$1"
}

# Tracked and new files as they are now, less those that git ignores.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$(dirname "$0")/.."
git ls-files -z --cached --others --exclude-standard | while IFS= read -r -d '' file; do
  if [[ -e $file ]]; then printf '%s\0' "$file"; fi
done | tar --null --files-from=- -czf "$scratch/coins-jax.tar.gz"

# A lost connection can leave a run behind. The lock shows whether its process id still holds.
# shellcheck disable=SC2016
install='set -e; mkdir -p ~/.coins-jax; cd ~/.coins-jax
flock -n lock true || { kill "$(cat pid)"; flock -w 600 lock true; }
rm -rf tree; mkdir tree; tar -xzf ../coins-jax.tar.gz -C tree
[ -x tools/bin/uv ] || python3 -m pip install --quiet --target tools uv
[ -d venv ] || tools/bin/uv venv --quiet --python 3.14 venv
cd tree; ../tools/bin/uv pip install --quiet --python ../venv -c constraints.txt -e ".[tpu]"'
# shellcheck disable=SC2016
train='cd ~/.coins-jax/tree; echo $$ >../pid
exec flock -n -F ../lock ../venv/bin/python launch/train.py --distributed'

# Only the first run may discard stages: a restart would throw its progress away.
flags=$(printf ' %q' "$@") later_flags=''
while (($#)); do
  case $1 in
    --redo) shift ;;
    --redo=*) ;;
    *) later_flags+=$(printf ' %q' "$1") ;;
  esac
  shift || true
done

run() {
  local given=$flags
  flags=$later_flags
  on_workers "$train$given"
}

# Empty if there is no such TPU.
state() {
  if [[ $dry_run ]]; then
    [[ $accelerator_type ]] || echo READY
  else
    tpu_vm list "--filter=name~/$tpu\$" '--format=value(state)'
  fi
}

make_ready() {
  local found
  while found=$(state) || fail "gcloud cannot list TPUs; see its message above"; [[ $found != READY ]]; do
    if [[ $accelerator_type && $found =~ ^(PREEMPTED|TERMINATED)$ ]]; then
      tpu_vm delete "$tpu" --quiet && continue
    elif [[ $accelerator_type && ! $found ]]; then
      tpu_vm create "$tpu" "--accelerator-type=$accelerator_type" "--version=$version" --spot &&
        return
    elif [[ ! $found ]] && ((try == 0)); then
      fail "there is no TPU $tpu in $zone; create it, or give --accelerator_type and --version"
    fi
    echo "$tpu is ${found:-absent}; trying again in $pause s" >&2
    sleep "$pause"
  done
}

for ((try = 0; try <= restarts; try++)); do
  make_ready
  status=0
  { tpu_vm scp "$scratch/coins-jax.tar.gz" "$tpu:" --worker=all &&
    on_workers "$install" && run; } || status=$?
  ((status)) || exit 0
  # A preemption takes a moment to show.
  sleep "$pause"
  # Status 1 is a message from train, which another try would only repeat.
  if ((status == 1)) && [[ $(state) == READY ]]; then
    fail "the run failed on a healthy TPU; see its message above"
  fi
  echo "the run was interrupted with status $status" >&2
done
fail "gave up after $restarts restart(s); the same command goes on from the last checkpoint"
