#!/usr/bin/env bash
# Prints the folder of the layer that the file $1 describes, and installs it if need be. A layer is a
# folder of PyPI packages that goes on PYTHONPATH, over the environment $2. Its file lists every
# package that the environment lacks. $3 is the C compiler.
set -euo pipefail
file=$1 python=$2/bin/python compiler=$3
cache=${GRADBUS_CACHE:?run this through ./dev}

prefix=$cache/layer-$({ cat "$file" && "$python" --version; } | sha256sum | cut -c1-12)
if [[ ! -e $prefix/.complete ]]; then
  (
    flock 9
    [[ -e $prefix/.complete ]] && exit
    echo "dev: installing ${file##*/} into $prefix (first use only)"
    rm -rf "$prefix"
    PYTHONPATH='' "$python" -m pip install --quiet --no-deps --no-compile --no-cache-dir \
      --root-user-action=ignore --target "$prefix" --requirement "$file"
    if [[ -d $prefix/torch ]]; then
      "$python" "$(dirname "$0")/stub_nvidia_libraries.py" "$prefix" "$compiler"
    fi
    touch "$prefix/.complete"
  ) 9>"$prefix.lock" >&2
fi
echo "$prefix"
