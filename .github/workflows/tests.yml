name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  UV_TORCH_BACKEND: cpu  # the runners have no room for CUDA's libraries, and no use for them

jobs:
  tests:
    name: ${{ matrix.os }}, ${{ matrix.versions }} versions
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        versions: [lowest, newest]
        include:
          - {versions: lowest, python: "3.11", resolution: lowest-direct}
          - {versions: newest, python: "3.14", resolution: highest}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true
      - name: Install
        # The test tools have no lower bounds, so only the product's own dependencies are pinned.
        run: |
          uv pip compile pyproject.toml --extra onnx --resolution ${{ matrix.resolution }} -o "$RUNNER_TEMP/pins.txt"
          uv pip install --editable ".[dev]" --constraints "$RUNNER_TEMP/pins.txt"
      - name: Hide the virtual GPU
        # A hosted Mac reports MPS, but runs out of memory on it at once or computes wrongly.
        if: runner.os == 'macOS'
        run: sed -i '' 's/torch._C._mps_is_available()/False/' .venv/lib/python*/site-packages/torch/backends/mps/__init__.py
      - run: python -m pytest

  checks:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        targets: [lint types, test-device]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.11"
          activate-environment: true
      - name: Install
        run: uv pip install --editable ".[dev]" && touch .venv/installed
      - run: make ${{ matrix.targets }}
