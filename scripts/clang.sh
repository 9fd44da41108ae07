# Sourced by scripts/test, after env.sh: gets the clang that the kernels' emulator compiles with.
# Keep it to bash 3.2, which is what macOS ships.
# shellcheck shell=bash disable=SC2154

# The places are those of tests/support/emulator/toolchain.py.
have_clang() {
  command -v "${EMULATOR_CLANG:-clang-19}" >/dev/null || [ -x "$root/.venv-clang/bin/clang" ]
}

# Takes what the packages are for, and then their names.
from_apt() {
  local sudo="" purpose="$1"
  shift
  command -v apt-get >/dev/null || return 1
  if [ "$(id -u)" != 0 ]; then
    sudo -n true 2>/dev/null || return 1
    sudo="sudo -n"
  fi
  echo "Installing $* with apt, for $purpose (once)..." >&2
  # One unreachable source fails the update, though the others may have the package.
  $sudo apt-get update -qq >&2 || true
  $sudo env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

clang_from_conda_forge() {
  command -v micromamba >/dev/null || return 1
  echo "Installing clang 19 into $root/.venv-clang, for the kernels' emulator (once)..." >&2
  micromamba create --quiet --yes --prefix "$root/.venv-clang" \
    --override-channels --channel conda-forge clangxx=19 >&2
}

warn_metal_untested() {
  {
    echo "================================================================================"
    echo "WARNING: every test of the GPU kernels will be SKIPPED."
    echo "$1"
    echo "================================================================================"
  } >&2
}

# A Mac needs no compiler: its tests run on real Metal.
use_clang() {
  case "$(uname -s) $(uname -m)" in
    Darwin*) ;;
    "Linux x86_64")
      have_clang || from_apt "the kernels' emulator" clang-19 || clang_from_conda_forge ||
        warn_metal_untested "Their emulator needs clang 19: install it, or set EMULATOR_CLANG to its path."
      ;;
    *) warn_metal_untested "They need a Mac, or x86-64 Linux for their emulator." ;;
  esac
}
