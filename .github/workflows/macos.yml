# Compiles the Metal kernels with Apple's compiler and runs them, which the emulator cannot do.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    strategy:
      fail-fast: false
      matrix:
        # Both are arm64. MLX compiles as Metal 3.2 on the first and as Metal 4 on the second.
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # A skip fails in CI, so this leaves out the emulator's own tests and other devices' backends.
      - name: Conformance suite and kernel tests
        run: >-
          scripts/test -k "not cpu and not cuda"
          tests/kernels/test_conformance.py
          tests/kernels/test_metal_linear.py
          tests/kernels/test_metal_swiglu.py
          tests/kernels/test_metal_attend.py
          tests/kernels/test_metal_gated_delta.py
          tests/kernels/test_metal_draft_sample.py
          tests/kernels/test_gpu_generation.py
