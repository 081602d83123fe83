#!/usr/bin/env bash
# Prints the folder of the conda environment that the file $1 describes, and installs it if need be.
# The folder is named after the file's content, so checkouts share it and an edit makes a new one.
set -euo pipefail
file=$1
cache=${GRADBUS_CACHE:?run this through ./dev}

# Runs the machine's micromamba, or else a copy in the cache, which is installed on first use.
run_micromamba() {
  if command -v micromamba >/dev/null; then
    micromamba "$@"
    return
  fi
  local own=$cache/micromamba
  (
    flock 8
    [[ -e $own/.complete ]] && exit
    echo "dev: installing micromamba into $own (first use only)" >&2
    rm -rf "$own"
    python3 "$(dirname "$0")/install_micromamba.py" "$own"
    touch "$own/.complete"
  ) 8>"$own.lock"
  MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$cache/downloads} "$own/bin/micromamba" "$@"
}

prefix=$cache/env-$(sha256sum <"$file" | cut -c1-12)
if [[ ! -e $prefix/.complete ]]; then
  mkdir -p "$cache"
  (
    flock 9
    [[ -e $prefix/.complete ]] && exit
    echo "dev: installing ${file##*/} into $prefix (first use only)"
    rm -rf "$prefix"
    run_micromamba create --quiet --yes --prefix "$prefix" --file "$file"
    touch "$prefix/.complete"
  ) 9>"$prefix.lock" >&2
fi
echo "$prefix"
