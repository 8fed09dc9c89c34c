name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one becomes python3.
          python-version: |
            3.12
            3.11
      # .ci/run would install it too, but only as root.
      - run: sudo apt-get update -qq && sudo apt-get install -qq -y spin
      - run: bash .ci/run
