# Sourced by scripts/test, after env.sh: puts a llama-server on PATH, for the tests of `compare`.
# Keep it to bash 3.2, which is what macOS ships.
# shellcheck shell=bash disable=SC2154

# This build has no vector instructions: it will do for tests, never for a speed.
llama_from_conda_forge() {
  command -v micromamba >/dev/null || return 1
  echo "Installing llama.cpp into $root/.venv-llama, for the tests of compare (once)..." >&2
  micromamba create --quiet --yes --prefix "$root/.venv-llama" \
    --override-channels --channel conda-forge 'llama.cpp=*=cpu*' >&2
}

use_llama_cpp() {
  PATH="$PATH:$root/.venv-llama/bin"
  command -v llama-server >/dev/null || llama_from_conda_forge ||
    echo "warning: the tests against llama.cpp will be skipped; put llama-server on PATH" >&2
}
