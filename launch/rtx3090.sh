#!/usr/bin/env bash
# From a pretraining file and a fine-tuning file to a chat model and its GGUF, on one RTX 3090.
#
#   launch/rtx3090.sh PRETRAIN_DATA CHAT_DATA OUT_FOLDER
#
# The same command again goes on where it stopped. PRETRAIN_FLAGS and CHAT_FLAGS add flags to the two runs.
set -euo pipefail

if [ $# -ne 3 ]; then
  echo "usage: $0 PRETRAIN_DATA CHAT_DATA OUT_FOLDER" >&2
  exit 2
fi
for data in "$1" "$2"; do
  [ -e "$data" ] || { echo "error: $data does not exist" >&2; exit 2; }
done
out=$3
read -ra pretrain_flags <<<"${PRETRAIN_FLAGS:-}"
read -ra chat_flags <<<"${CHAT_FLAGS:-}"

# In the background, so that a signal to this script is passed on at once and the run saves.
stage() {
  minimind-ds "$@" &
  local child=$! status=0
  trap 'kill -TERM "$child" 2>/dev/null || true' TERM INT HUP USR1
  while wait "$child" && status=0 || status=$?; kill -0 "$child" 2>/dev/null; do :; done
  [ "$status" -eq 0 ] || exit "$status"
}

stage train --deepspeed_config zero2_rtx3090.json --data "$1" --out "$out/pretrain" "${pretrain_flags[@]}"
stage train --deepspeed_config zero2_rtx3090.json --micro-batch-size 16 --accumulation-steps 1 \
  --data "$2" --init-from "$out/pretrain" --out "$out/chat" "${chat_flags[@]}"
if [ ! "$out/chat.gguf" -nt "$out/chat/model/model.safetensors" ]; then
  rm -f "$out/chat.gguf"
  stage export "$out/chat" --out "$out/chat.gguf"
fi
printf 'Try it: minimind-ds generate %q --chat\n    or: llama-cli -m %q\n' "$out/chat" "$out/chat.gguf"
