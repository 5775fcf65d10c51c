#!/usr/bin/env bash
# Runs the native kernels' tests on other builds of them: other_builds.sh PYTHON BUILD...
#
# asan: with AddressSanitizer. avx2: for x86 processors without AVX-512.
# arm: in Python for aarch64, which needs Debian's qemu-user, g++-aarch64-linux-gnu and mmdebstrap.
set -euo pipefail
python=$1
cd "$(dirname "$0")/../.."
export JAX_PLATFORMS=cpu JAX_DISABLE_MOST_OPTIMIZATIONS=1
tests=(-m pytest -q --noconftest -p no:cacheprovider tests/kernels)
tests+=(--ignore=tests/kernels/test_{choice,fused_attention_on_meshes,triton}.py)
tests+=(-k 'native or mixture or packed')

on_arm() {
    local root=${TMPDIR:-/tmp}/gshard-moe-arm-$UID
    if [ ! -d "$root/packages" ]; then
        mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm "$root"
        "$python" -m pip install -q --target "$root/packages" --python-version 3.11 \
            --platform=manylinux{2014,_2_27,_2_28}_aarch64 --only-binary :all: \
            'etils[epath]' flax jax optax pydantic pytest ruamel.yaml xxhash
    fi
    CXX='aarch64-linux-gnu-g++ -march=armv8-a' PYTHONPATH=$root/packages \
        qemu-aarch64 -cpu cortex-a72 -L "$root" "$root/usr/bin/python3.11" "${tests[@]}"
}

for build in "${@:2}"; do
    echo "The kernels, built for $build"
    case $build in
    asan)
        # It must be loaded before Python, and libstdc++ before it looks for `throw`.
        runtime="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
        CXX='env -u LD_PRELOAD g++ -fsanitize=address' LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0:hard_rss_limit_mb=5000 \
            "$python" "${tests[@]}" --capture=sys
        ;;
    avx2) CXX='c++ -march=haswell' "$python" "${tests[@]}" ;;
    arm) on_arm ;;
    *) echo "No build is called '$build'." >&2 && exit 2 ;;
    esac
done
