# Both targets contain a prebuilt binary; see docs/images.md.
#   cargo build-static
#   buildah build --target minimal --tag toleration-propagator .
ARG UBI=ubi9/ubi-minimal

FROM scratch AS minimal
ARG TARGETARCH
# .ci/binaries/ARCH is a symlink to target/TRIPLE/release. The build fails if the binary is missing.
COPY .ci/binaries/${TARGETARCH}/toleration-propagator /toleration-propagator
COPY LICENSE target/NOTICE[S] /licenses/
USER 65532
ENTRYPOINT ["/toleration-propagator"]

FROM ${UBI} AS ubi
ARG VENDOR
ARG MAINTAINER
ARG VERSION=0.3.0
ARG RELEASE=1
# Certification requires the partner's own VENDOR and MAINTAINER, so they have no defaults.
RUN : "${VENDOR:?pass --build-arg VENDOR=...}" "${MAINTAINER:?pass --build-arg MAINTAINER=...}"
LABEL name="toleration-propagator" \
      vendor="${VENDOR}" \
      maintainer="${MAINTAINER}" \
      version="${VERSION}" \
      release="${RELEASE}" \
      summary="Carries a Subscription's tolerations to an operator's DaemonSets" \
      description="A sidecar that renders an operator's manifests with its OLM Subscription's settings, applies them and repairs drift."
COPY --from=minimal / /
USER 65532
ENTRYPOINT ["/toleration-propagator"]

# The last stage is the default for a build without --target.
FROM minimal
