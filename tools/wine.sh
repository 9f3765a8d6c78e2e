#!/usr/bin/env bash
# Runs integration/test_any_platform.py on Windows builds of Python and torch, under Wine:
#   tools/wine.sh [PYTEST ARGUMENTS]
# It needs wine and micromamba. The environment is kept under VENVS for the next run.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$(realpath "${VENVS:-.}")/.venv-wine

if [ ! -d "$home" ]; then
    micromamba create --quiet --yes --prefix "$home" --platform win-64 --channel conda-forge python=3.11
    python3 -m pip install --quiet --upgrade --target "$home/Lib/site-packages" \
        --platform win_amd64 --python-version 3.11 --only-binary :all: --no-deps \
        torch filelock fsspec mpmath networkx sympy typing_extensions numpy \
        cloudpickle jinja2 markupsafe psutil rich markdown-it-py mdurl pygments threadpoolctl \
        pytest colorama iniconfig packaging pluggy pytest-xdist execnet
fi

# Wine 8 lacks complex arithmetic in its C library, and the NUMA calls that OpenMP makes.
export WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d" KMP_AFFINITY=disabled
export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEPATH="Z:$home;Z:$home/Library/bin"
unset PYTHONDONTWRITEBYTECODE
winecfg -v win10
# Through pipes, as Python under Wine cannot use a redirected file.
: | wine "$home/python.exe" -m pytest integration/test_any_platform.py "$@" 2>&1 | cat
