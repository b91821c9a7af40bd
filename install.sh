#!/usr/bin/env bash
# Make .venv and install this checkout into it: bash install.sh [EXTRA,EXTRA]
# Does nothing when that has been done for the present pyproject.toml.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
extras="${1:-}"
python="${PYTHON:-python3}"
installed=".venv/installed-${extras:-base}.toml"

if cmp -s pyproject.toml "$installed"; then exit 0; fi
if [ ! -x .venv/bin/pip ]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: Python 3.11 or newer is needed. Install it, and name it if need be: PYTHON=python3.12" >&2
        exit 1
    fi
    "$python" -m venv .venv
fi
echo "Installing into $PWD/.venv (a few minutes, once)" >&2
.venv/bin/python -m pip install --quiet torch==2.13.0 --editable ".${extras:+[$extras]}" >&2
cp pyproject.toml "$installed"
