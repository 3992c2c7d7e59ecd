#!/usr/bin/env bash
# Runs the core tests, and `serve` in front of the stand-in for Strata, on a Windows CPython under Wine. Needs Debian's wine and wine64, and micromamba.
set -euo pipefail
root=$PWD/.wine
export WINEPREFIX=$root/prefix WINEDEBUG=-all WINEDLLOVERRIDES=ucrtbase=n
if [ ! -e "$root/ready-with-serve" ]; then
    micromamba create -y -q -p "$root/python" --platform win-64 -c conda-forge python=3.11
    project="tomllib.load(open('pyproject.toml', 'rb'))['project']"
    listing="import tomllib; p = $project; print(*p['dependencies'], *p['optional-dependencies']['serve'], sep='\n')"
    mapfile -t needs < <("$1" -c "$listing")
    "$1" -m pip install -q --upgrade --target "$root/python/Lib/site-packages" --platform win_amd64 --python-version 3.11 \
        --only-binary=:all: "${needs[@]}" colorama pyreadline3 gguf hypothesis ml-dtypes pytest pytest-timeout
    mkdir -p "$WINEPREFIX"
    WINEDLLOVERRIDES='mscoree=;mshtml=' wine winecfg -v win10
    touch "$root/ready-with-serve"
fi
# The arguments after the Python are pytest's, and take the place of these tests.
tests=(tests/blocks tests/config tests/conversations tests/tiers tests/values tests/cli/test_commands.py
    tests/cli/test_operating.py tests/test_format.py tests/test_slots.py tests/serve/test_strata_files.py
    tests/serve/test_stopping.py)
if [ $# -gt 1 ]; then tests=("${@:2}"); fi
# Wine's Python cannot start without pipes or a console for its standard streams.
: | STRATA_TEST_SEEDS=1 STRATA_TEST_CORRUPTIONS=30 wine "$root/python/python.exe" -m pytest -q -p no:cacheprovider \
    "${tests[@]}" 2>&1 | cat
