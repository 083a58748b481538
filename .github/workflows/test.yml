name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      OMP_NUM_THREADS: 1
      TORCHINDUCTOR_COMPILE_THREADS: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install a CPU build of torch
        run: python -m pip install --constraint constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - name: Put the C++ compiler on the path, for Inductor
        if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - run: python -m isonorm
      - run: python -m pytest --numprocesses auto --dist loadfile

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint docs
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
