# Builds the wheels on one Linux runner, tests each on its own platform, and attaches them to the
# release of a version's tag. It also builds from source on each platform.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash -el {0}

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - name: Check that the tag names the version
        if: github.ref_type == 'tag'
        run: grep -F "\"${GITHUB_REF_NAME#v}\"" torch_pad_ext/_version.py
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: build
          create-args: python=3.11 cuda-nvcc-impl=13.0
          condarc: "channels: [conda-forge]"
      - run: make wheels
      - run: make wheel-check-macos
      - name: Make the sdist
        run: |
          python -m pip install build
          python -m build --sdist
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist/

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        form: [wheel, sdist]
    runs-on: ${{ matrix.runner }}
    env:
      OMP_WAIT_POLICY: passive
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - name: Install torch and what the tests need
        run: |
          python -m pip install 'pip>=25.1'
          python -m pip install torch --group test
      - if: matrix.form == 'wheel'
        run: python -m pip install --no-index --find-links dist --only-binary ':all:' torch_pad_ext
      - if: matrix.form == 'sdist'
        run: python -m pip install dist/*.tar.gz
      - name: Give torch.compile its compiler
        if: runner.os == 'Windows'
        uses: TheMrMilchmann/setup-msvc-dev@v4
        with:
          arch: x64
      - name: Test the installed package
        run: |
          rm -r torch_pad_ext
          python -m torch_pad_ext
          python -m pytest -q -n auto --dist loadfile tests/kernels tests/enable tests/api

  release:
    needs: test
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - name: Publish, with the changelog's first section as the notes
        run: |
          awk '/^## / { sections++; next } sections == 1' CHANGELOG.md > notes.md
          gh release create "$GITHUB_REF_NAME" dist/* --notes-file notes.md
        env:
          GH_TOKEN: ${{ github.token }}
