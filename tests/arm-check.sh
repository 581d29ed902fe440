#!/usr/bin/env bash
# Runs the kernels' tests on an emulated Arm CPU. It shows that they are right there, and nothing of their speed.
# Needs Debian's qemu-user-static and mmdebstrap. DEBIAN_MIRROR names another mirror than apt's first.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/arm
root=$work/root
site=$work/site

if [ ! -e "$work/ready" ]; then
  rm -rf "$work" && mkdir -p "$work"
  mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' | sed -n 1p)}
  mmdebstrap --variant=extract --architectures=arm64 --include=python3.11,libstdc++6,libgomp1 bookworm "$root" "$mirror"
  install=(.venv/bin/pip install --quiet --target "$site" --python-version 3.11 --only-binary=:all:)
  for tag in manylinux_2_{35,34,31,28,27}_aarch64 manylinux2014_aarch64; do install+=(--platform "$tag"); done
  # pip judges a dependency by the host, and would fetch CUDA's libraries for these. torch 2.9 is a CPU build on Arm.
  "${install[@]}" --no-deps 'torch==2.9.1' peft accelerate
  "${install[@]}" 'transformers>=5.27,<6' numba llguidance pydantic-settings jinja2 sympy networkx psutil scipy pytest hypothesis
  touch "$work/ready"
fi

# The tests that start another process would leave the emulator.
exec qemu-aarch64-static -cpu neoverse-n1 -L "$root" -E PYTHONHOME="$root/usr" -E PYTHONPATH="$site" \
  "$root/usr/bin/python3.11" -m pytest tests/core/test_kernels.py -k "not without_numba and not avx2" "$@"
