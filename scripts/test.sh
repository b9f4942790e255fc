#!/usr/bin/env bash
# Lint, types, layers and tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
mmicl_setup dev
cd "$root"
ruff check .
ruff format --check .
mypy
lint-imports
OMP_NUM_THREADS=1 pytest --numprocesses=2 --dist=loadfile "$@"
