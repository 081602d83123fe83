#!/usr/bin/env bash
# Tests and measures gradbus on this machine's GPUs. It needs NVIDIA's driver, and uses the PyTorch
# and the NCCL of $PYTHON (default: python3). Exits with 77 if there is no GPU.
set -uo pipefail
root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
python=${PYTHON:-python3}
scratch=$(mktemp -d /tmp/gradbus-bundle-XXXXXX)
trap 'rm -rf "$scratch"' EXIT
export PATH=$root/bin:$PATH PYTHONPATH=$root/python PYTHONDONTWRITEBYTECODE=1 TMPDIR=$scratch
export GRADBUS_TEST_GPU=real GRADBUS_TEST_DAEMON=$root/bin/gradbusd GLOO_SOCKET_IFNAME=lo

failed=()
# Runs the step called $1 for at most $2 seconds. The limits add up to under eight minutes.
step() {
  local name=$1 seconds=$2 start=$SECONDS
  shift 2
  echo "== $name"
  timeout --kill-after 2 "$seconds" "$@" || failed+=("$name")
  echo "== $name took $((SECONDS - start)) s"
}

# Starts a daemon for the steps that follow.
mkfifo "$scratch/log"
export GRADBUS_SOCKET=$scratch/gradbusd.sock
start_daemon() {
  gradbusd 2>"$scratch/log" &
  daemon=$!
  exec 3<"$scratch/log"
  read -r greeting <&3 && echo "$greeting"
}
stop_daemon() {
  kill "$daemon"
  cat <&3
  wait "$daemon"
}

start_daemon && gradbus status && gpu_test --gtest_list_tests >/dev/null
started=$?
stop_daemon
((started == 0)) || exit 1
if ! gpu_worker count; then
  echo "The programs start, but this machine has no usable GPU. NOTHING WAS TESTED." >&2
  exit 77
fi

has_torch=false
if nccl=$("$python" -c 'import torch
print(next((line.split()[-1] for line in open("/proc/self/maps") if "libnccl.so" in line), ""))'); then
  has_torch=true
  export GRADBUS_NCCL=${GRADBUS_NCCL:-${nccl:-libnccl.so.2}}
fi

step "end-to-end suite" 220 gpu_test
if $has_torch; then
  start_daemon
  for expandable in False True; do
    PYTORCH_CUDA_ALLOC_CONF=expandable_segments:$expandable \
      step "DDP, expandable_segments:$expandable" 40 "$python" -m torch.distributed.run \
      --standalone --local-addr 127.0.0.1 --nproc-per-node 2 "$root/tests/torch_training.py" cuda
  done
  stop_daemon
else
  failed+=("DDP, for want of PyTorch")
fi
step benchmark 150 "$python" "$root/bench/gpu_bench.py" "$root/bin/gpu_worker"

if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
fi
echo "PASSED in $SECONDS s"
