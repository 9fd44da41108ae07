# Sourced by the other scripts: makes a virtual environment that holds this checkout.
# Keep it to bash 3.2, which is what macOS ships.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fail() {
  echo "error: $*" >&2
  exit 1
}

# Prints the extra that installs MLX's backend here. A Mac needs none.
mlx_extra() {
  case "$(uname -s)" in
    Darwin)
      if [ "$(sysctl -n sysctl.proc_translated 2>/dev/null)" = 1 ]; then
        fail "this shell runs under Rosetta, where MLX cannot; start a native one with 'arch -arm64 zsh'"
      fi
      [ "$(uname -m)" = arm64 ] || fail "MLX does not run on Intel Macs; use Apple silicon or Linux"
      [ "$(sw_vers -productVersion | cut -d. -f1)" -ge 14 ] || fail "MLX needs macOS 14 or later; update macOS"
      ;;
    Linux)
      case "$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')" in
        12) echo cuda12 ;;
        1[3-9]) echo cuda13 ;;
        *) echo cpu ;;
      esac
      ;;
    *) fail "MLX does not run on $(uname -s); use macOS or Linux (WSL counts)" ;;
  esac
}

# MLX has wheels for these versions, and none for an Intel Python on a Mac.
suitable_python() {
  "$1" -c '
import ensurepip, platform, sys
intel_mac = (platform.system(), platform.machine()) == ("Darwin", "x86_64")
sys.exit(intel_mac or not (3, 11) <= sys.version_info[:2] <= (3, 14))' >/dev/null 2>&1
}

# Prints the path of uv, installing it inside the checkout if the machine has none.
find_uv() {
  command -v uv && return
  python3 -m pip install --quiet --disable-pip-version-check --upgrade --target "$root/.venv-uv" uv >&2 ||
    fail "found no Python 3.11-3.14 and could not install uv to fetch one; install either and run this again"
  echo "$root/.venv-uv/bin/uv"
}

create_environment() {
  local python uv
  rm -rf "$1"
  for python in python3 python3.13 python3.12 python3.11 python3.14; do
    if suitable_python "$python"; then
      "$python" -m venv "$1" || fail "could not create $1; check that the disk has room"
      return
    fi
  done
  uv=$(find_uv) || exit 1
  "$uv" venv --quiet --seed --managed-python --python 3.12 "$1" >&2 ||
    fail "uv could not fetch Python 3.12; check the network, or install Python 3.11-3.14"
}

# use_environment FOLDER [EXTRAS]: installs what is missing and puts the environment on PATH.
use_environment() {
  local venv="$root/$1" backend extras stamp
  backend=$(mlx_extra) || exit 1
  extras=$(echo "$backend,${2:-}" | sed 's/^,//; s/,$//')
  stamp="$root $backend $(cksum <"$root/pyproject.toml")"
  # The backends overwrite each other's files, and an environment cannot be moved: start afresh.
  if [ ! -x "$venv/bin/python" ] || [ "$(cat "$venv/.stamp" 2>/dev/null)" != "$stamp" ]; then
    create_environment "$venv"
    echo "$stamp" >"$venv/.stamp"
  fi
  if [ ! -e "$venv/.installed-$extras" ]; then
    echo "Installing mlx-mtp${extras:+[$extras]} into $venv (once)..." >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
      --editable "$root${extras:+[$extras]}" >&2 ||
      fail "the installation failed (pip's reason is above); check the network and the disk, then run this again"
    touch "$venv/.installed-$extras"
  fi
  export PATH="$venv/bin:$PATH"
}
