name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, windows-2022]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      SYCLONE_TEST_REQUIRE: cpu,sycl:cpu
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Compile only llama.cpp's core library
        if: runner.os == 'Linux'
        run: echo "CMAKE_ARGS=-DCMAKE_PROJECT_llama_cpp_INCLUDE=$PWD/.ci/llama.cmake" >>"$GITHUB_ENV"
      - name: Install syclone and the reference implementations
        run: python -m pip install --no-cache-dir build ".[sycl,dev]" -r .ci/references.txt
      - name: Register the SYCL CPU device, which an elevated process finds only in the registry
        if: runner.os == 'Windows'
        shell: cmd
        run: reg add HKLM\SOFTWARE\Khronos\OpenCL\Vendors /v intelocl64.dll /t REG_DWORD /d 0 /f
      - name: Lint and check types
        if: runner.os == 'Linux'
        run: ruff check . && ruff format --check . && mypy && lint-imports
      - run: python -m pytest -n auto
      - name: Build the wheel and the bundle
        run: |
          python -m build --wheel
          syclone bundle build/syclone --layers sycl
          build/syclone/syclone devices
          # Artifacts do not preserve file modes, so upload an archive.
          tar -czf "dist/syclone-$RUNNER_OS.tar.gz" -C build syclone
      - uses: actions/upload-artifact@v7
        with:
          name: syclone-${{ runner.os }}
          path: dist

  install:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, windows-2022]
        python: ["3.12", "3.13", "3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install uv
      - run: python .ci/installs.py --all --pip --resolve --pythons ${{ matrix.python }}
