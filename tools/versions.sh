#!/usr/bin/env bash
# Runs the tests on the oldest and the newest supported Python and torch:
#   tools/versions.sh [PYTEST ARGUMENTS]
# OLDEST and NEWEST name the interpreters. The environments are kept under VENVS for the next run.
set -uo pipefail
cd "$(dirname "$0")/.."
status=0

test_with() {
    local python=$1 venv="${VENVS:-.}/.venv-$2" pins=$3
    shift 3
    # shellcheck disable=SC2086  # The pins are separate words.
    { [ -d "$venv" ] || "$python" -m venv "$venv"; } &&
        "$venv/bin/python" -m pip install --quiet -e ".[test]" $pins &&
        "$venv/bin/python" -c "import sys, torch; print(sys.version, torch.__version__)" &&
        "$venv/bin/python" -m pytest -n 2 "$@" || status=1
}

test_with "${OLDEST:-python3.10}" oldest "torch==2.1.* numpy<2" "$@"
test_with "${NEWEST:-python3.14}" newest "torch" "$@"
exit $status
