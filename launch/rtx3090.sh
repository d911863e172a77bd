#!/usr/bin/env bash
# From a pretraining file and a fine-tuning file to a chat model and its GGUF, on one RTX 3090.
#
#   launch/rtx3090.sh OUT_FOLDER                                       # MiniMind's own data; HUB=ms for ModelScope
#   launch/rtx3090.sh PRETRAIN_DATA CHAT_DATA OUT_FOLDER
#   PAIRS=pairs.jsonl PROMPTS=prompts.jsonl launch/rtx3090.sh ...      # and on through DPO, GRPO or both
#
# The same command again goes on where it stopped. PRETRAIN_FLAGS, CHAT_FLAGS, DPO_FLAGS and GRPO_FLAGS add flags to
# the runs. REWARD names GRPO's rewards; by default that is the right answer.
set -euo pipefail

if [ $# -eq 1 ] && [[ $1 != -* ]]; then
  case ${HUB:-hf} in
    # Upstream has replaced these files before.
    hf) published=hf://datasets/jingyaogong/minimind_dataset@312afb4f76391145c6902f765bb51691c09a12f5 ;;
    ms) published=ms://datasets/gongjy/minimind_dataset ;;
    *) echo "error: HUB is hf or ms, not $HUB" >&2; exit 2 ;;
  esac
  set -- "$published/pretrain_t2t_mini.jsonl" "$published/sft_t2t_mini.jsonl" "$1"
  # One odd record among two million must not stop the job halfway. Those that are skipped are counted.
  PRETRAIN_FLAGS="--skip-bad ${PRETRAIN_FLAGS:-}" CHAT_FLAGS="--skip-bad ${CHAT_FLAGS:-}"
  # At 3.3 bytes a token, the two files have 360M and 480M tokens. The times are `plan`'s for those.
  cat <<END
This trains MiniMind on its published data, from $published.
disk  about 8 GB: 2.8 GB of downloads, 2.2 GB of tokens in the cache, and the rest for the two runs
time  about 2 hours on an RTX 3090, besides the downloads: 20 minutes to tokenise, 40 to pretrain and 50 to fine-tune
These are estimates. You can stop at any time, and the same command goes on; only a file that was half downloaded
may start over.
END
elif [ $# -ne 3 ]; then
  echo "usage: $0 [PRETRAIN_DATA CHAT_DATA] OUT_FOLDER" >&2
  exit 2
fi
for data in "$1" "$2" ${PAIRS:+"$PAIRS"} ${PROMPTS:+"$PROMPTS"}; do
  [[ -e $data || $data == *://* || -f ${data%/*} ]] || { echo "error: $data does not exist" >&2; exit 2; }
done
out=$3
read -ra pretrain_flags <<<"${PRETRAIN_FLAGS:-}"
read -ra chat_flags <<<"${CHAT_FLAGS:-}"
read -ra dpo_flags <<<"${DPO_FLAGS:-}"
read -ra grpo_flags <<<"${GRPO_FLAGS:-}"
read -ra rewards <<<"${REWARD:-answer}"

# In the background, so that a signal to this script is passed on at once and the run saves.
stage() {
  minimind-ds "$@" &
  local child=$! status=0
  trap 'kill -TERM "$child" 2>/dev/null || true' TERM INT HUP USR1
  while wait "$child" && status=0 || status=$?; kill -0 "$child" 2>/dev/null; do :; done
  [ "$status" -eq 0 ] || exit "$status"
}

stage train --data "$1" --out "$out/pretrain" "${pretrain_flags[@]}"
stage train --data "$2" --init-from "$out/pretrain" --out "$out/chat" "${chat_flags[@]}"
last=$out/chat
if [ -n "${PAIRS:-}" ]; then
  stage train --data "$PAIRS" --init-from "$last" --out "$out/dpo" "${dpo_flags[@]}"
  last=$out/dpo
fi
if [ -n "${PROMPTS:-}" ]; then
  stage train --data "$PROMPTS" --reward "${rewards[@]}" --init-from "$last" --out "$out/grpo" "${grpo_flags[@]}"
  last=$out/grpo
fi
if [ ! "$last.gguf" -nt "$last/model/model.safetensors" ]; then
  rm -f "$last.gguf"
  stage export "$last" --out "$last.gguf"
fi
printf 'Try it: minimind-ds generate %q --chat\n    or: minimind-ds serve %q\n' "$last" "$last"
