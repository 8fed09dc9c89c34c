name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 120
    strategy:
      matrix:
        # The wheel for 3.12 uses the stable ABI, and serves later versions too.
        python: ["3.11", "3.12"]
    env:
      AUDITWHEEL_PLAT: manylinux_2_28_x86_64
    steps:
      - uses: actions/checkout@v4
      - name: Build for every GPU architecture, and repair
        run: .ci/wheel dist --python python${{ matrix.python }}
      - name: Check the wheel on CPU devices
        run: |
          uv venv --python python${{ matrix.python }} build/check
          uv pip install --python build/check dist/*.whl
          build/check/bin/python -P -m jax_ext check
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
