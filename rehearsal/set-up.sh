#!/usr/bin/env bash
# Install torch's CUDA build (several GB) into FOLDER/venv, and build the null driver into FOLDER/lib.
#   rehearsal/set-up.sh FOLDER TORCH_VERSION
set -euo pipefail
cd "$(dirname "$0")/.."
home=$1 torch=$2
lib=$home/lib

# The stamp holds what was asked for, since every file of a new checkout looks new.
wanted=$(cat requirements.txt constraints.txt rehearsal/set-up.sh rehearsal/driver/*.c | sha256sum)
[ "$wanted" != "$(cat "$home/ready" 2>/dev/null)" ] || exit 0

[ -x "$home/venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$home/venv"
grep -v '^torch==' constraints.txt >"$home/constraints.txt"
# With ===, pip passes over builds such as 2.11.0+cpu.
DS_ACCELERATOR=cpu "$home/venv/bin/pip" install --quiet -c "$home/constraints.txt" "torch===$torch" \
  -r requirements.txt transformers accelerate pytest pytest-xdist hypothesis

site=$("$home/venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
mkdir -p "$lib"
# Between them, two wheels bring CUDA's headers. So no toolkit is needed.
headers=(-I"$site/nvidia/cu13/include" -I"$site/triton/backends/nvidia/include")
gcc -O1 -w -fPIC -c "${headers[@]}" rehearsal/driver/cuda.c -o "$lib/cuda.o"

# Every other CUDA function that torch or Triton calls gets a body that just reports success.
called() {
  nm -Du "$site"/torch/lib/lib{torch_cuda,c10_cuda,torch_python,caffe2_nvrtc}.so |
    awk '{sub(/@.*/, "", $2); print $2}' | grep -E '^(cuda[A-Z]|cublas|nccl[A-Z]|cu[A-Z])'
  cat "$site"/triton/backends/nvidia/driver.{c,py} | grep -oE '\bcu[A-Z][A-Za-z0-9_]+\(' | tr -d '('
  printf '%s\n' cuInit cuCtxSetCurrent cuFuncSetCacheConfig cuModuleUnload
}
written() { nm "$lib/cuda.o" | awk '$2 == "T" {print $3}'; }
left_to_the_real_libraries='GetErrorString|GetErrorName|ncclGetVersion|ncclGetLastError|cublasGetStatus|cublasLtGetVersion'
called | sort -u | grep -vE "$left_to_the_real_libraries" | grep -vxFf <(written) |
  sed 's/.*/int &() { return 0; }/' >"$lib/rest.c"

gcc -w -shared -fPIC -Wl,-soname,libcuda.so.1 "$lib/cuda.o" "$lib/rest.c" -o "$lib/libcuda.so.1" -ldl
ln -sf libcuda.so.1 "$lib/libcuda.so"
gcc -w -shared -fPIC rehearsal/driver/nvml.c -o "$lib/libnvidia-ml.so.1"
echo "$wanted" >"$home/ready"
