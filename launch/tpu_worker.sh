#!/usr/bin/env bash
# What launch/tpu_pod.sh runs on each worker: `start RUN TRAIN_FLAG ...` or `poll RUN`.
# gcloud repeats a command whose connection has dropped, so neither may mind being repeated.
set -euo pipefail

action=$1 run=$HOME/.coins-jax/runs/$2
shift 2
mkdir -p "$run"
cd "$HOME/.coins-jax"

install() {
  rm -rf tree && mkdir tree && tar -xzf ../coins-jax.tar.gz -C tree &&
    { [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --target tools uv; } &&
    { [[ -d venv ]] || tools/bin/uv venv --quiet --python "$(cat tree/.python-version)" venv; } &&
    (cd tree && ../tools/bin/uv pip install -q --python ../venv -c constraints.txt -e '.[tpu]')
}

train() {
  # An earlier run holds the chips until it has saved. Its lock shows that its pid still holds.
  exec 8>lock
  flock -n 8 || { kill "$(cat pid)" || true; flock -w 600 8; } || return 1
  echo "$BASHPID" >pid
  install || return 1
  cd tree
  exec ../venv/bin/python launch/train.py --distributed "$@"
}

# Whoever holds this lock keeps the run alive.
exec 9>"$run/alive"
case $action in
  start)
    if flock -n 9 && [[ ! -e $run/log ]]; then
      setsid bash "$HOME/tpu_worker.sh" detached "${run##*/}" "$@" 7>&9 </dev/null &>"$run/log" &
    fi
    ;;
  detached)
    (train "$@") && status=0 || status=$?
    echo "$status" >"$run/status"
    ;;
  poll)
    if flock -n 9; then state=$(cat "$run/status" 2>/dev/null || echo lost); else state=running; fi
    touch "$run/log" "$run/shown"
    tail -c "+$(($(wc -c <"$run/shown") + 1))" "$run/log" | tee -a "$run/shown"
    printf '\ncoins-jax-state %s\n' "$state"
    ;;
esac
