#!/usr/bin/env bash
# Downloads the Debian package $1 and unpacks it into the folder $2. It needs no privileges.
set -euo pipefail
package=$1 folder=$2
apt=(apt-get -qq -o "Dir::State::Lists=$folder" -o "Dir::Cache=$folder" -o APT::Sandbox::User=)

mkdir -p "$folder/partial"
cd "$folder"
"${apt[@]}" update
"${apt[@]}" download "$package"
dpkg-deb --extract "$package"_*.deb .
