#!/usr/bin/env bash
# Lint, types, layers and tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
mmicl_setup dev
cd "$root"
ruff check .
ruff format --check .
lint-imports
mypy & # It takes one core, so the tests start beside it.
types=$!
status=0
OMP_NUM_THREADS=1 pytest --numprocesses=2 --dist=loadfile "$@" || status=$?
if [ $# = 0 ]; then # The other tests hide the CPU's bf16 from their process.
  pytest -m bf16 tests/models/test_cpu_bf16.py || status=$?
fi
wait "$types" || { echo "mypy failed: its errors are above." >&2; status=1; }
exit "$status"
