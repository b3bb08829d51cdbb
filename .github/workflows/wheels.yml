name: wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [CMakeLists.txt, pyproject.toml, "csrc/**", scripts/framework.py, .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # pyproject.toml says what is built. Its test is a fine-tune, which fails unless the native kernels run.
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pipx run --spec "cibuildwheel~=4.4" cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error

  source:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: make test-installs
      - run: .venv/bin/uv build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: source
          path: dist/*.tar.gz
          if-no-files-found: error
