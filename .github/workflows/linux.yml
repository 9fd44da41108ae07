# Everything that a change must pass, with the CPU kernels and the GPU kernels' emulator.
name: Linux

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # scripts/test installs llama.cpp with it. Without that, tests would be skipped, which fails.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
