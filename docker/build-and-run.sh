#!/usr/bin/env bash
# Build the Dockerfile with buildah on a debootstrap base, and run its entrypoint: one node, a stop, two nodes.
# For machines with no Docker engine. Needs root, buildah and debootstrap. It uses this machine's apt sources,
# certificates and pip settings, so it works behind a mirror.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --root "$scratch/images" --runroot "$scratch/run" --storage-driver vfs "$@"; }

# shellcheck disable=SC2016 # apt's own placeholders
read -r mirror release < <(apt-get indextargets --format '$(REPO_URI) $(RELEASE)' 'Origin: Debian' | sed -n 1p)
debootstrap --variant=minbase --include=ca-certificates "$release" "$scratch/base" "$mirror" >"$scratch/debootstrap.log"
cp -r /usr/local/share/ca-certificates/. "$scratch/base/usr/local/share/ca-certificates/"
chroot "$scratch/base" update-ca-certificates
base=$(buildah from scratch)
buildah add --quiet "$base" "$scratch/base" /
buildah config --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt "$base"
if [ -d "${PIP_FIND_LINKS:-}" ]; then
  buildah add --quiet "$base" "$PIP_FIND_LINKS" /wheels
  buildah config --env PIP_FIND_LINKS=/wheels "$base"
fi
buildah commit --quiet --rm "$base" localhost/base
buildah bud --pull-never --build-arg BASE=localhost/base --file docker/Dockerfile --tag minimind-ds .

work=$scratch/work
chmod 755 "$scratch"
install -d -o 1234 -g 1234 "$work"
seq -f 'line %g of a small corpus' 500 >"$work/corpus.txt"
container=$(buildah from --pull-never minimind-ds)
# `buildah run` does not apply the image's entrypoint by itself.
read -ra entrypoint < <(buildah inspect --format '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}' "$container" && echo)
# shellcheck disable=SC2086 # the last argument is a list of words
run() { buildah run --volume "$work:/work" --env TINI_SUBREAPER=1 "${@:1:$# - 1}" "$container" -- "${entrypoint[@]}" ${!#}; }
flags="--data corpus.txt --model tiny --max-seq-len 32 --tokens-per-step 256"

run --user 1234:1234 doctor
run --user 1234:1234 "$flags --steps 5 --out one"
grep -q ', compiled' "$work/one/run.json"

run --user 0 "$flags --no-compile --steps 100000 --out stopped" &
until [ -s "$work/stopped/metrics.jsonl" ]; do kill -0 $! && sleep 1; done
descendants() { for child in $(pgrep -P "$1"); do echo "$child" && descendants "$child"; done; }
for process in $(descendants $!); do
  [ "$(ps -o comm= -p "$process")" != tini ] || kill -TERM "$process" # as `docker stop` does
done
wait $! || true
grep -q '"status": "paused"' "$work/stopped/run.json"

nodes=()
for rank in 0 1; do
  run --user 1234:1234 --env NNODES=2 --env NODE_RANK=$rank --env MASTER_ADDR=127.0.0.1 --env GLOO_SOCKET_IFNAME=lo \
    "$flags --no-compile --steps 5 --out two" &
  nodes+=($!)
done
for node in "${nodes[@]}"; do wait "$node"; done
grep -q '"ranks": 2' "$work/two/run.json"
[ -z "$(find "$work/one" "$work/two" "$work/stopped" ! -uid 1234)" ]
echo "the image trains on one node and on two, saves when stopped, and its files belong to the user"
