# Compiles the Metal kernels with Apple's compiler and runs them, which the emulator cannot do.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash # which brings pipefail

jobs:
  metal:
    strategy:
      fail-fast: false
      matrix:
        # Both are arm64. MLX compiles as Metal 3.2 on the first and as Metal 4 on the second.
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # A skip fails in CI, so this leaves out the emulator's own tests and other devices' backends.
      # The virtual GPU reports no SIMD-group matrices, but runs them, so every kernel is tried.
      - name: Conformance suite and kernel tests
        run: >-
          bash scripts/test -k "not cpu and not cuda"
          tests/kernels/test_conformance.py
          tests/kernels/test_gpu_generation.py
          tests/kernels/test_gpu_token_counts.py
          tests/kernels/test_metal_attend.py
          tests/kernels/test_metal_fusions.py
          tests/kernels/test_metal_linear.py
          tests/kernels/test_metal_sampling.py
      - name: First-use check, doctor, generate and verify on a published model
        if: ${{ !cancelled() }}
        run: .venv-test/bin/python -m scripts.smoke_test Qwen/Qwen3.5-0.8B | tee -a "$GITHUB_STEP_SUMMARY"
