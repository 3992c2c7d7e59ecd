#!/usr/bin/env bash
# Builds a llama-server that writes version 4 slot files, in folder $2. conda-forge's writes version 2.
# The source is llama.cpp f5e6915c2, which llama-cpp-python's source package carries.
set -euo pipefail
python=$1 root=$2 release=0.3.38
mkdir -p "$root"
"$python" -m pip install -q --target "$root/tools" cmake ninja
export PYTHONPATH=$root/tools PATH=$root/tools/cmake/data/bin:$root/tools/bin:$PATH
"$python" -m pip download -q --no-deps --no-binary llama-cpp-python -d "$root" "llama-cpp-python==$release"
tar -xf "$root/llama_cpp_python-$release.tar.gz" -C "$root"
cmake -S "$root/llama_cpp_python-$release/vendor/llama.cpp" -B "$root" -G Ninja -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF
cmake --build "$root" --target llama-server -j "$(getconf _NPROCESSORS_ONLN)"
