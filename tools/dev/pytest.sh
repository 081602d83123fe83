#!/usr/bin/env bash
# Sets up what some Python tests need, and runs pytest. $1 lists those needs, which select_tests.py
# defines, with commas between them. The other arguments are pytest's.
set -euo pipefail
needs=,$1,
shift
# shellcheck source=tools/dev/common.sh
source "$(dirname "$0")/common.sh"

targets=()
if [[ $needs == *,driver,* ]]; then
  targets+=(//tests/sim:all)
fi
if [[ $needs == *,gpu-programs,* ]]; then
  targets+=(//tests/gpu:libc10_cuda.so //bench/gpu:gpu_worker)
fi
if [[ $needs == *,simulation,* ]]; then
  targets+=(//tests/scale:simulate)
fi
build_and_activate python "${targets[@]}"
add_binutils

# The tests use copies, because bazel-bin follows whichever configuration Bazel has built last.
if [[ $needs == *,driver,* ]]; then
  install -CD -t "$out/test" "$out"/bazel-bin/tests/sim/{libcuda.so.1,libnvidia-ml.so.1}
  install -CD -t "$out/test/framework" "$out/bazel-bin/tests/sim/libnccl.so.2"
fi
if [[ $needs == *,gpu-programs,* ]]; then
  install -CD -t "$out/test" "$out"/bazel-bin/{tests/gpu/libc10_cuda.so,bench/gpu/gpu_worker}
fi
if [[ $needs == *,simulation,* ]]; then
  install -CD -t "$out/test" "$out/bazel-bin/tests/scale/simulate"
fi
if [[ $needs == *,mpi,* ]]; then
  GRADBUS_TEST_MPIRUN=$(environment mpi)/bin/mpirun
  export GRADBUS_TEST_MPIRUN
fi
if [[ $needs == *,operations,* ]]; then
  PATH=$PATH:$(environment operations)/bin:$GRADBUS_CACHE/debian/usr/bin
  # conda-forge has no promtool, so it comes from Debian's package. Without apt, its tests skip.
  command -v promtool >/dev/null ||
    "$root/tools/dev/unpack_debian_package.sh" prometheus "$GRADBUS_CACHE/debian" || true
fi
if [[ $needs == *,trainers,* ]]; then
  # It stays off the path, since Accelerate and others would import DeepSpeed in every test.
  GRADBUS_TEST_TRAINERS=$(layer trainers)
  export GRADBUS_TEST_TRAINERS
fi
if [[ $needs =~ ,(torch-[a-z]+), ]]; then
  activate_layer "${BASH_REMATCH[1]}"
fi

# The tests start thousands of processes, each of which would otherwise compile the package.
unset PYTHONDONTWRITEBYTECODE
cd "$root"
exec pytest "$@"
