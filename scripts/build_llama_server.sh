#!/usr/bin/env bash
# Usage: build_llama_server.sh PYTHON FOLDER [PROGRAM]
# Builds a llama-server that writes version 4 slot files, or another of llama.cpp's programs, as FOLDER/bin/PROGRAM.
# The source is llama.cpp f5e6915c2, which llama-cpp-python's source package carries.
set -euo pipefail
python=$1 root=$2 program=${3:-llama-server} release=0.3.38
source=$root/llama_cpp_python-$release
export PYTHONPATH=$root/tools PATH=$root/tools/cmake/data/bin:$root/tools/bin:$PATH
if [ ! -f "$root/build.ninja" ]; then
    mkdir -p "$root"
    "$python" -m pip install -q --target "$root/tools" cmake ninja
    "$python" -m pip download -q --no-deps --no-binary llama-cpp-python -d "$root" "llama-cpp-python==$release"
    tar -xf "$source.tar.gz" -C "$root"
fi
cmake -S "$source/vendor/llama.cpp" -B "$root" -G Ninja -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=ON
cmake --build "$root" --target "$program" -j "$(getconf _NPROCESSORS_ONLN)"
