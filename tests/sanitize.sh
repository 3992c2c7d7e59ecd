#!/usr/bin/env bash
# Runs the tests that drive the native core under ASan with UBSan, and under TSan.
set -euo pipefail
mkdir -p build
for kind in address,undefined thread; do
    library=$PWD/build/core-${kind%,*}.so
    g++ -std=c++17 -O1 -g -pthread -shared -fPIC -fsanitize=$kind -fno-sanitize-recover=all native/*.cpp -o "$library"
    runtime=$(g++ -print-file-name="lib${kind:0:1}san.so")
    echo "== $kind"
    # Python itself leaks at exit, and TSan needs its address space laid out without randomisation.
    ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1 STRATA_TIERS_NATIVE=$library \
        setarch -R env LD_PRELOAD="$runtime $(g++ -print-file-name=libstdc++.so)" \
        "$1" -m pytest -q --capture=sys -p no:cacheprovider \
        tests/transfer/test_native.py tests/conversations/test_park_restore.py tests/conversations/test_live.py tests/blocks/test_processes.py tests/blocks/test_damage.py \
        tests/values/test_blobs.py tests/conversations/test_drop.py \
        -k "not (kill or fork or garbage or corruption or imports or other_source or without_avx2 or forgets)"
done
