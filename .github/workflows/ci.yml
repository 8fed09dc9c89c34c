name: CI

on:
  push:
    branches: [main]
  pull_request:
  # Each run installs the newest jax, so this finds a release of jax that breaks us.
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      # .ci/run would install it too, but only as root.
      - run: sudo apt-get update -qq && sudo apt-get install -qq -y spin
      # The tests of KV links make network namespaces.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run
