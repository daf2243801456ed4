name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          # The migration tests build earlier releases.
          fetch-depth: 0
      # Installing packages and running the image test require root. The runner's conda installs the control plane.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" cargo test --test cluster migrations -- --ignored
