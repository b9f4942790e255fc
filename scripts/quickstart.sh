#!/usr/bin/env bash
# The main job: scripts/quickstart.sh [--data DIR] [--out DIR] [--seed N] [key=value ...]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
mmicl_setup
exec mmicl run quickstart "$@"
