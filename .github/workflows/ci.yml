name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: rust:1.95-bookworm
      # The checks make network namespaces, and trace the programs that they start.
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: .ci/run
