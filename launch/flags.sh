# shellcheck shell=bash
# Sourced by the launchers.

# Takes --redo out of the array `flags`. A restart that repeated it would lose all progress.
drop_redo() {
  set -- "${flags[@]}"
  flags=()
  while (($#)); do
    case $1 in
      --redo) shift ;;
      --redo=*) ;;
      *) flags+=("$1") ;;
    esac
    shift || true
  done
}
