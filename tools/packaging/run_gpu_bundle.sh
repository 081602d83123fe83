#!/usr/bin/env bash
# Tests and measures gradbus on this machine's GPUs, and writes all that it finds to the file that
# its argument names (default: gradbus-gpu-report.txt). It needs NVIDIA's driver, and uses the
# PyTorch and the NCCL of $PYTHON (default: python3). Exits with 77 if there is no GPU.
set -uo pipefail
root=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
python=${PYTHON:-python3}
scratch=$(mktemp -d /tmp/gradbus-bundle-XXXXXX)
trap 'rm -rf "$scratch"' EXIT
export PATH=$root/bin:$PATH PYTHONPATH=$root/python PYTHONDONTWRITEBYTECODE=1 TMPDIR=$scratch

mkfifo "$scratch/log"
gradbusd --socket "$scratch/gradbusd.sock" 2>"$scratch/log" &
daemon=$!
exec 3<"$scratch/log"
read -r first_line <&3 && echo "$first_line" && gradbus status --socket "$scratch/gradbusd.sock" &&
  gpu_test --gtest_list_tests >/dev/null
started=$?
kill "$daemon"
cat <&3
((started == 0)) || exit 1
if ! timeout 20 gpu_worker count; then
  echo "The programs start, but this machine has no usable GPU. NOTHING WAS TESTED." >&2
  exit 77
fi

"$python" "$root/tests/gpu_bundle_steps.py" "$root" "${1:-gradbus-gpu-report.txt}"
