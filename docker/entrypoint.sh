#!/usr/bin/env bash
# No arguments: the demo. Flags, or `train`: training through the deepspeed launcher. Anything else passes through.
# NNODES, NODE_RANK and MASTER_ADDR (and MASTER_PORT, NUM_GPUS) make it one node of several.
set -euo pipefail

fail() {
  echo "error: $1" >&2
  exit 2
}

# Started as root, become the owner of the mounted folder, so that what is written there is theirs.
if [ "$(id -u)" -eq 0 ] && [ "$(stat -c %u .)" -ne 0 ]; then
  exec setpriv --reuid "$(stat -c %u .)" --regid "$(stat -c %g .)" --clear-groups "$0" "$@"
fi
# A user that the image does not know has neither a name nor a home, and torch wants both.
export USER=${USER:-trainer}
[ -w "${HOME:-/nowhere}" ] || export HOME=/tmp
# Downloads, token stores and compiled code outlive the container if they lie on the volume.
[ ! -w . ] || export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$PWD/.cache}
export MODELSCOPE_CACHE=${MODELSCOPE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/modelscope}
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-${XDG_CACHE_HOME:-/tmp}/torchinductor}

nodes=${NNODES:-1}
case "${1:-demo}" in
  -h | --help | --version) exec minimind-ds "$@" ;;
  -*) set -- train "$@" ;;
  train | demo) set -- "${@:-demo}" ;;
  doctor) [ "$nodes" != 1 ] || exec minimind-ds "$@" ;;
  serve) exec minimind-ds serve --host 0.0.0.0 "${@:2}" ;; # a published port does not reach the container's loopback
  clean | prepare | plan | check | eval | generate | export | report | bench) exec minimind-ds "$@" ;;
  *) exec "$@" ;;
esac

[[ " $* " != *" --help "* ]] || exec minimind-ds "$@"
[ -w . ] || [[ " $* " == *" --out"* ]] || fail "$PWD is not writable by user $(id -u). Pass --user \"\$(id -u):\$(id -g)\" to docker run."
ranks=${NUM_GPUS:-$(python3 -c 'import torch; print(max(1, torch.cuda.device_count()))')}
[[ $nodes =~ ^[1-9][0-9]*$ && $ranks =~ ^[1-9][0-9]*$ ]] || fail "NNODES and NUM_GPUS must be whole numbers from 1"
launcher=(deepspeed --master_port "${MASTER_PORT:-29500}")
if [ "$nodes" -gt 1 ]; then
  [ -n "${MASTER_ADDR:-}" ] || fail "NNODES is $nodes, so MASTER_ADDR must name the node of rank 0"
  if ! [[ ${NODE_RANK:-} =~ ^[0-9]+$ ]] || [ "$NODE_RANK" -ge "$nodes" ]; then
    fail "NNODES is $nodes, so NODE_RANK must be from 0 to $((nodes - 1))"
  fi
  # With a hostfile the launcher numbers the GPUs from 0, whatever was chosen.
  [ "${CUDA_VISIBLE_DEVICES:-$(seq -s, 0 $((ranks - 1)))}" = "$(seq -s, 0 $((ranks - 1)))" ] ||
    fail "on several nodes, choose GPUs with docker run --gpus device=..., not with CUDA_VISIBLE_DEVICES"
  hostfile=$(mktemp)
  for ((node = 0; node < nodes; node++)); do echo "node$node slots=$ranks"; done >"$hostfile"
  launcher+=(--hostfile "$hostfile" --no_ssh --node_rank "$NODE_RANK" --master_addr "$MASTER_ADDR")
elif [[ ${CUDA_VISIBLE_DEVICES:-} =~ (GPU|MIG)- ]]; then
  # deepspeed takes only numbers there, and no UUIDs. One rank needs no launcher at all.
  [ "$ranks" -gt 1 ] || exec minimind-ds "$@"
  launcher=(torchrun --standalone --nproc-per-node "$ranks")
elif [ -n "${NUM_GPUS:-}" ] || [ -z "${CUDA_VISIBLE_DEVICES:-}" ]; then
  launcher+=(--num_gpus "$ranks") # this flag would override a choice made in CUDA_VISIBLE_DEVICES
fi

# `deepspeed` dies of SIGTERM and leaves its ranks behind, and the container would end with it, in mid-save.
# So the signal goes to the ranks, its grandchildren, and their exit status comes back through it.
stop() {
  local helper
  if [ "${launcher[0]}" = torchrun ]; then # the ranks are its children
    pkill -TERM -P "$group" || kill -TERM "$group" 2>/dev/null || true
    return
  fi
  if ! { helper=$(pgrep -d, -P "$group") && pkill -TERM -P "$helper"; }; then
    kill -TERM -- "-$group" 2>/dev/null || true # no rank has started yet
  fi
}
set -m
"${launcher[@]}" --module minimind_ds "$@" </dev/null &
group=$! status=0
set +m
trap stop TERM INT HUP USR1
while wait "$group" && status=0 || status=$?; kill -0 "$group" 2>/dev/null; do :; done
exit "$status"
