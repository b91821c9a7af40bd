#!/usr/bin/env bash
# Set up, then run a preset from text to chat: bash speedrun.sh [demo|laptop|gpu|node] [--help]
set -euo pipefail
root="$(dirname "${BASH_SOURCE[0]}")"
bash "$root/install.sh"
exec "$root/.venv/bin/python" -P -m scripts.speedrun "$@"
