#!/usr/bin/env bash
# Set up, then run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash install.sh dev,fp8,lm-eval
OMP_NUM_THREADS=1 exec .venv/bin/python -m pytest --numprocesses=2 --dist=worksteal "$@"
