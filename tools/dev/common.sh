# shellcheck shell=bash
# The functions that ./dev and pytest.sh build with. Sourcing this file installs the C++ toolchain.

root=$(readlink -f "$(dirname "${BASH_SOURCE[0]}")/../..")
out=$root/build
GRADBUS_CACHE=$(realpath -ms "${GRADBUS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gradbus}")
export GRADBUS_CACHE

# Prints the folder of the environment that environment-$1.yml describes, installing it if need be.
environment() {
  "$root/tools/dev/environment.sh" "$root/environment-$1.yml"
}

build_env=$("$root/tools/dev/environment.sh" "$root/environment.yml")

# Prints the folder of the packages that tools/dev/layers/$1.txt adds to the Python environment,
# installing them if need be.
layer() {
  "$root/tools/dev/layer.sh" "$root/tools/dev/layers/$1.txt" "$(environment python)" \
    "$build_env/bin/x86_64-conda-linux-gnu-gcc"
}

# Runs Bazel with the toolchain of environment.yml.
bazel() {
  local command=$1
  shift
  local -a flags=()
  case $command in
    build | test | run | info | query | cquery | aquery)
      flags=(
        "--repo_env=GRADBUS_BUILD_ENV=$build_env"
        "--repo_env=PATH=/usr/bin:/bin"
        "--repo_env=CC=$build_env/bin/x86_64-conda-linux-gnu-gcc"
        "--repo_env=AR=$build_env/bin/x86_64-conda-linux-gnu-ar"
        "--repo_env=BAZEL_CXXOPTS=-std=c++20:-isystem:$build_env/include:-isystem:$build_env/targets/x86_64-linux/include"
        "--repo_env=BAZEL_LINKOPTS=-fuse-ld=bfd:-L$build_env/lib:-Wl,--as-needed"
        "--repo_env=BAZEL_LINKLIBS=-lstdc++:-lm"
        "--disk_cache=$GRADBUS_CACHE/bazel"
      )
      ;;
  esac
  # conda-forge's `bazel` wrapper splits arguments at spaces, so call what it wraps.
  (cd "$root" && GRADBUS_USER_PATH=$PATH "$build_env/bin/bazel-real" \
    "--output_user_root=$build_env/share/bazel" "--server_javabase=$build_env/lib/jvm" \
    --max_idle_secs=900 "$command" "${flags[@]}" "$@")
}

# Makes build/python an installed distribution, so that PyTorch finds the wheel's entry points there.
write_dist_info() {
  local folder=$out/python/gradbus.dist-info version
  version=$(sed -n 's/.*kVersion = "\(.*\)".*/\1/p' "$root/base/version.h")
  mkdir -p "$folder"
  # Other commands may be reading these files, so each is replaced in one step.
  printf 'Metadata-Version: 2.1\nName: gradbus\nVersion: %s\n' "$version" >"$folder/new"
  mv "$folder"/{new,METADATA}
  sed -n '/^\[project.entry-points/,/^$/{s/project.entry-points.//; s/"//g; p}' \
    "$root/pyproject.toml" >"$folder/new"
  mv "$folder"/{new,entry_points.txt}
}

# Builds the product and any further targets, and lays the product out under build/.
build() {
  local -a quiet=(--show_result=0 "--ui_event_filters=-info,-warning")
  [[ -e $out/bin/gradbusd ]] && quiet+=(--noshow_progress) || echo "dev: building gradbus" >&2
  bazel build "${quiet[@]}" //:product "$@" </dev/null >&2
  mkdir -p "$out"/{bin,lib,include,python}
  (
    flock 9
    install -C "$out"/bazel-bin/{daemon/gradbusd,cli/gradbus} "$out/bin"
    install -C "$out/bazel-bin/client/libgradbus.so" "$out/lib"
    install -C -m 644 "$root"/client/include/gradbus.h{,pp} "$out/include"
    cp -rsf "$root"/client/python/{gradbus,_gradbus_autoload} "$out/python"
    find "$out/bazel-bin/client/" -maxdepth 3 -name '*.abi3.so' -type f \
      -exec install -C -t "$out/python/gradbus" {} +
    ln -sf -t "$out/python/gradbus" ../../bin ../../lib
    write_dist_info
    ln -sfT "$build_env" "$out/toolchain"
    find "$out/python" -xtype l -delete
  ) 9>"$out/.lock"
}

# Installs what Bazel would install before it compiles anything; see tools/bazel/conda.bzl.
install_headers() {
  PIP_NO_DEPS=1 environment headers >/dev/null
}

# Builds the product and the targets that follow $1. Then puts the product, and the Python of the
# environment $1, in reach of later commands.
build_and_activate() {
  local name=$1 python_env
  shift
  # The environment downloads while the compiler works. Installations take turns, so the one that
  # the compiler needs comes first.
  install_headers
  environment "$name" >/dev/null &
  build "$@"
  wait $!
  python_env=$(environment "$name")
  export PATH=$out/bin:$python_env/bin:$PATH
  export PYTHONPATH=$out/python${PYTHONPATH:+:$PYTHONPATH}
  export CPATH=$out/include${CPATH:+:$CPATH}
  export LIBRARY_PATH=$out/lib${LIBRARY_PATH:+:$LIBRARY_PATH}
  export LD_LIBRARY_PATH=$out/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# Puts the layer $1 in reach of later commands.
activate_layer() {
  local folder
  folder=$(layer "$1")
  export PYTHONPATH=$PYTHONPATH:$folder PATH=$PATH:$folder/bin
  # A layer is compiled as it is imported, which must happen only once.
  unset PYTHONDONTWRITEBYTECODE
  # These layers have only stubs of NVIDIA's libraries.
  if [[ $1 == torch-* ]]; then export CUDA_VISIBLE_DEVICES=; fi
}

# The tests and the benchmark inspect the library, also on machines without a compiler.
add_binutils() {
  export PATH=$PATH:$build_env/x86_64-conda-linux-gnu/bin
}
