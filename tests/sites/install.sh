#!/usr/bin/env bash
# Installs the programs that `make integration` starts: Debian's if run as root, and the others
# below the folder $1. A program that cannot be installed here is left out, and its tests skip.
set -euo pipefail
tools=$(realpath -m "$1")
mkdir -p "$tools/bin"

packages=(chromium fuse3 munge nginx-light openssh-server slurm-client slurmctld slurmd wine wine64)
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
        # The tests start servers of their own on loopback, so the system must not start any.
        if [ ! -e /usr/sbin/policy-rc.d ]; then
            printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
            chmod +x /usr/sbin/policy-rc.d
            trap 'rm /usr/sbin/policy-rc.d' EXIT
        fi
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            "${packages[@]}" >/dev/null
    fi
    mkdir -p /run/sshd
else
    echo "Not root on Debian, so these are not installed: ${packages[*]}" >&2
fi

if [ ! -e "$tools/bin/weed" ] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$tools/seaweedfs" --channel conda-forge seaweedfs
    ln -s ../seaweedfs/bin/weed "$tools/bin/"
fi
if [ ! -e "$tools/bin/azurite-blob" ] && command -v npm >/dev/null; then
    npm install --silent --global --prefix "$tools" azurite
fi

windows=$tools/windows
if [ ! -e "$windows/bcryptprimitives.dll" ] && hash micromamba wine 2>/dev/null; then
    micromamba create --quiet --yes --prefix "$windows" --platform win-64 \
        --channel conda-forge python=3.11
    .venv-uv/bin/uv pip install --quiet --python-platform windows --python-version 3.11 \
        --target "$windows/Lib/site-packages" --requirements pyproject.toml \
        h5py pandas pytest pytest-timeout
    # Wine 8 lacks this library, which Rust's programs load. An older call does the same work.
    echo 'EXPORTS ProcessPrng=advapi32.SystemFunction036' >"$windows/random.def"
    ld -m i386pep --shared --entry 0 -o "$windows/bcryptprimitives.dll" "$windows/random.def"
fi
