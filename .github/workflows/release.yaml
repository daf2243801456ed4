name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  tag:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: .ci/release check "$GITHUB_REF_NAME"

  ci:
    needs: tag
    uses: ./.github/workflows/ci.yaml

  cli:
    needs: ci
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, os: linux, architectures: amd64 arm64 ppc64le s390x}
          - {runner: macos-15, os: darwin, architectures: amd64 arm64}
    runs-on: ${{ matrix.runner }}
    env:
      OS: ${{ matrix.os }}
      ARCHITECTURES: ${{ matrix.architectures }}
    steps:
      - uses: actions/checkout@v4
      - if: matrix.os == 'linux'
        run: sudo apt-get update && sudo apt-get install -y {gcc-{aarch64,powerpc64le,s390x}-linux-gnu,libc6-dev-{arm64,ppc64el,s390x}-cross}
      - run: for architecture in $ARCHITECTURES; do .ci/release cli "$OS" "$architecture"; done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: target/dist/*.tar.gz

  publish:
    needs: cli
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      # The repository variable IMAGE is the image name, including the registry and excluding the tag.
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update && sudo apt-get install -y {gcc-{aarch64,powerpc64le,s390x}-linux-gnu,libc6-dev-{arm64,ppc64el,s390x}-cross}
      - run: .ci/release image "${IMAGE:?set the repository variable IMAGE}:${GITHUB_REF_NAME#v}" amd64 arm64 ppc64le s390x
      - uses: actions/download-artifact@v4
        with:
          path: target/dist
          merge-multiple: true
      - run: |
          page=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY
          .ci/release index "$page" "$page/releases/download/$GITHUB_REF_NAME"
      - env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          buildah login --username "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}" <<<"$REGISTRY_PASSWORD"
          buildah manifest push --all "$IMAGE:${GITHUB_REF_NAME#v}" "docker://$IMAGE:${GITHUB_REF_NAME#v}"
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md target/dist/*
