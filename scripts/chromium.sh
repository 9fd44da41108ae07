# Sourced by scripts/test, after clang.sh: gets the browser in which the server's page is tested.
# Keep it to bash 3.2, which is what macOS ships.
# shellcheck shell=bash

use_chromium() {
  command -v chromedriver >/dev/null ||
    from_apt "the tests of the server's page" chromium chromium-driver ||
    echo "warning: the tests of the server's page will be skipped; put chromedriver on PATH" >&2
}
