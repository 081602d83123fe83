#!/usr/bin/env bash
# Run by `./dev lint [TOOL...]` and `./dev format`, which put the linters on PATH and pass the
# folders of the toolchain and of Open MPI.
set -uo pipefail
mode=$1 build_env=$2 mpi_env=$3
shift 3
cd "$(dirname "$0")/.." || exit

# Prints the project's files that match any of the patterns.
files() {
  local file
  git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do
    [[ -e $file ]] && echo "$file"
  done
}
mapfile -t c_family < <(files '*.c' '*.cc' '*.cu' '*.h' '*.hpp' '*.proto')
mapfile -t starlark < <(files '*.bzl' 'BUILD' '*/BUILD' 'WORKSPACE')
mapfile -t shell < <(files '*.sh' dev .ci/run)

if [[ $mode == format ]]; then
  clang-format -i "${c_family[@]}" &&
    buildifier "${starlark[@]}" &&
    ruff check --quiet --select I --fix-only &&
    ruff format --quiet
  exit
fi

flags=(
  --target="$(uname -m)-conda-linux-gnu" --gcc-toolchain="$build_env"
  --sysroot="$build_env/$(uname -m)-conda-linux-gnu/sysroot"
  -I. -Iclient/include -isystem "$(readlink -f build/bazel-bin)" -isystem "$build_env/include"
  -isystem "$build_env/targets/x86_64-linux/include" -idirafter "$mpi_env/include" -DNDEBUG
)
for folder in build/bazel-bin/../../../external/conda_headers/include/*; do
  flags+=(-isystem "$folder")
done
cxx_flags=(
  -std=c++20 -DSPDLOG_COMPILED_LIB -DSPDLOG_FMT_EXTERNAL -DHWY_COMPILE_ONLY_STATIC
  -DPy_LIMITED_API=0x030a0000
)

# Runs clang-tidy on the files that standard input lists; the arguments are compiler flags.
tidy() {
  xargs -P "$(nproc)" -I '{}' clang-tidy --quiet '{}' -- "$@" "${flags[@]}" 2>&1 |
    sed '/warnings\? generated\.$/d'
}

# The same for C++, with the folder $1 for its files. The other arguments are libraries' headers,
# which would take half of its time if they were not precompiled.
tidy_cxx() {
  local work=$1
  shift
  printf '#include <%s>\n' bits/stdc++.h fmt/format.h "$@" >"$work/headers.h" &&
    clang++-22 "${cxx_flags[@]}" "${flags[@]}" -fpch-instantiate-templates \
      -xc++-header "$work/headers.h" -o "$work/headers.pch" &&
    unite "$work" | tidy "${cxx_flags[@]}" -include-pch "$work/headers.pch"
}

# Prints the sources that standard input lists, but one file for all those of a folder that
# tools/bazel/unity.bzl compiles together, and for the same reason. It writes that file under $1.
unite() {
  local work=$1 file folder
  while read -r file; do
    folder=$(dirname "$file")
    while [[ $folder == daemon/* && ! -e $folder/BUILD ]]; do folder=$(dirname "$folder"); done
    if grep -qs '^unity(' "$folder/BUILD"; then
      mkdir -p "$work/$folder"
      [[ -e $folder/.clang-tidy ]] && cp "$folder/.clang-tidy" "$work/$folder"
      echo "#include \"$file\"  // NOLINT(bugprone-suspicious-include)" >>"$work/$folder/all.cc"
    else
      echo "$file"
    fi
  done
  find "$work" -name all.cc
}

tidy_all() {
  local status=0 tests='_test\.cc$|^tests/(gpu|support)/'
  rm -rf build/tidy && mkdir -p build/tidy/{product,tests}
  files '*.cc' | grep -E "$tests" | tidy_cxx build/tidy/tests gmock/gmock.h &
  files '*.cc' | grep -Ev "$tests" | tidy_cxx build/tidy/product || status=1
  files '*.c' | tidy -std=c11 || status=1
  wait $! || status=1
  return "$status"
}

lint() {
  case $1 in
    clang-format) clang-format --dry-run --Werror "${c_family[@]}" ;;
    clang-tidy) tidy_all ;;
    buildifier) buildifier -mode=check -lint=warn "${starlark[@]}" ;;
    shellcheck) shellcheck "${shell[@]}" ;;
    ruff) ruff check --quiet && ruff format --check --quiet ;;
    mypy) PYTHONPATH='' mypy --strict ;;
    *)
      echo "no lint is called '$1'" >&2
      return 1
      ;;
  esac
}

(($#)) || set -- clang-format buildifier shellcheck ruff mypy clang-tidy
# The tools run side by side, since most use one core, and report in order.
reports=$(mktemp -d)
trap 'rm -rf "$reports"' EXIT
tools=("$@") pids=() failed=()
for i in "${!tools[@]}"; do
  lint "${tools[i]}" >"$reports/$i" 2>&1 &
  pids+=($!)
done
for i in "${!tools[@]}"; do
  echo "== ${tools[i]}"
  wait "${pids[i]}" || failed+=("${tools[i]}")
  cat "$reports/$i"
done
if ((${#failed[@]})); then
  echo "lint failed: ${failed[*]}" >&2
  exit 1
fi
