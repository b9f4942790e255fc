# Sourced by the other scripts. Creates .venv with pinned versions if need be, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

mmicl_setup() {
  local extras=${1:-} venv=$root/.venv stamp python
  stamp=$venv/.installed-$({ echo "$root"; cat "$root/pyproject.toml" "$root/constraints.txt"; } | cksum | cut -d' ' -f1)
  if [ ! -e "$stamp-$extras" ] && [ ! -e "$stamp-dev" ]; then
    if [ ! -x "$venv/bin/pip" ]; then
      for python in ${PYTHON:-python3.11 python3 python3.12 python3.13} ""; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
      done
      [ -n "$python" ] || { echo "error: Python 3.11 or later is needed. Set PYTHON to one." >&2; exit 2; }
      "$python" -m venv "$venv"
    fi
    echo "Installing into $venv" >&2
    "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" \
      --editable "$root${extras:+[$extras]}" >&2
    touch "$stamp-$extras"
  fi
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
