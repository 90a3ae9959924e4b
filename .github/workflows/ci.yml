name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        command: [.ci/run, make older-check]
    runs-on: ubuntu-24.04
    # For nvcc. No GPU is needed.
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 45
    env:
      # torch's CPU build, which is gigabytes smaller.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - run: apt-get update && apt-get install -y git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - run: ${{ matrix.command }}
