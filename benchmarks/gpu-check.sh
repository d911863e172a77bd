#!/usr/bin/env bash
# The GPU tests, the track and a short benchmark, from the bare source tree: gpu-check.sh OUT_FOLDER [bench flags]
# Each part has a time limit, so that the whole ends within GPU_CHECK_SECONDS and keeps what it has.
# GPU_CHECK_TRACK has more flags for the track.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3} out=$1 limit=${GPU_CHECK_SECONDS:-540} status=0
shift
mkdir -p "$out"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "error: torch sees no GPU")' || exit 2

part() {
  # On SIGINT pytest still prints the failures so far.
  timeout --signal INT --kill-after 10 "$2" "$python" "${@:3}" 2>&1 | tee "$out/$1.txt" || status=1
}
part doctor $((limit / 9)) -m minimind_ds doctor
part tests $((limit / 4)) -m pytest --verbose --gpu
part track $((limit / 3)) -m minimind_ds bench track --out "$out" --seeds 1 --time-limit $((limit / 3 - 20))s \
  ${GPU_CHECK_TRACK:-}
part bench $((limit - 10 - SECONDS)) -m minimind_ds bench --peers benchmarks --out "$out" --suites speed --repeats 1 \
  --micro-batch-sizes 128 --time-limit $((limit - 30 - SECONDS))s "$@"
exit "$status"
