#!/usr/bin/env bash
# Verifies on a test cluster that a Subscription's toleration lets the example agent run on a tainted worker.
set -euo pipefail

print_usage() {
  cat >&2 <<'TEXT'
Usage: olm/okd-test.sh REPOSITORY [WORKER]

Builds four images and pushes them under REPOSITORY (such as registry.example.com/me), which the
cluster must be able to pull from. Taints WORKER (default: the first), installs the example operator
in the namespace node-agent-test, and waits for its pod on that worker. Then it removes the taint
and the namespace. The images are not deleted.

Needs cargo, buildah (logged in), and oc logged in as an admin to an OKD or OpenShift test cluster
with a second worker, for OLM's own pods.
  OPM_IMAGE    the catalog's base image (default: the cluster's own, which on OpenShift requires its pull secret)
  AGENT_BASE   the agent's base image (default: ubi9/ubi-minimal)
  TIMEOUT      in seconds, for each of the two waits (default: 600)
TEXT
  exit 2
}
[[ $# -ge 1 && $# -le 2 && $1 != -* ]] || print_usage

repository=${1%/}
namespace=node-agent-test
taint=keep-out=yes:NoSchedule
timeout=${TIMEOUT:-600}
cd "$(dirname "$0")/.."
propagator=$PWD/target/debug/toleration-propagator

exit_with_error() {
  echo "okd-test: $*" >&2
  exit 1
}

for program in cargo buildah oc; do
  command -v "$program" >/dev/null || exit_with_error "$program is not on PATH"
done
worker=${2:-$(oc get nodes -l node-role.kubernetes.io/worker -o 'jsonpath={.items[0].metadata.name}')}
taints=$(oc get node "$worker" -o 'jsonpath={.spec.taints[*].key}')
[[ " $taints " != *" keep-out "* ]] || exit_with_error "$worker already has a keep-out taint; select another WORKER or remove the taint"
existing=$(oc get namespace "$namespace" --ignore-not-found -o name)
[[ -z $existing ]] || exit_with_error "the namespace $namespace already exists; delete it before you run this script"
opm_image=${OPM_IMAGE:-$(oc adm release info --image-for=operator-registry)}

work_directory=$(mktemp -d)
tainted=false
installed=false
clean_up() {
  if $tainted; then oc adm taint node "$worker" "$taint-" || true; fi
  if $installed; then oc delete namespace "$namespace" --wait=false || true; fi
  rm -rf "$work_directory"
}
trap clean_up EXIT

# Builds and pushes the image $1, and adds a rule to pins.sed that replaces its placeholder with its digest.
publish_image() {
  local name=$1 image=$repository/$1
  shift
  buildah build --tag "$image:0.1.0" "$@"
  buildah push --digestfile "$work_directory/digest" "$image:0.1.0"
  pinned=$image@$(cat "$work_directory/digest")
  echo "s|example.com/$name:[0-9.]*|$pinned|" >>"$work_directory/pins.sed"
}
write_pinned_file() {
  mkdir -p "$(dirname "$work_directory/$2")"
  sed -f "$work_directory/pins.sed" "$1" >"$work_directory/$2"
}

cargo build --locked
cargo build-static
publish_image node-agent --build-arg "BASE=${AGENT_BASE:-ubi9/ubi-minimal}" examples/node-agent
publish_image toleration-propagator --target minimal .
write_pinned_file examples/node-agent/manifests/daemonset.yaml manifests/daemonset.yaml
"$propagator" package --bundle examples/node-agent/bundle --manifests "$work_directory/manifests" --image "$pinned" --out "$work_directory/bundle"
"$propagator" check --certified "$work_directory/bundle"
publish_image node-agent-bundle "$work_directory/bundle"
write_pinned_file olm/catalog/node-agent.yaml index/catalog/node-agent.yaml
publish_image node-agent-catalog --build-arg "OPM_IMAGE=$opm_image" --file olm/catalog.Containerfile "$work_directory/index"
write_pinned_file olm/install.yaml install.yaml

tainted=true
oc adm taint node "$worker" "$taint"
oc create namespace "$namespace"
installed=true
oc apply --namespace "$namespace" --filename "$work_directory/install.yaml"

echo "Waiting for OLM to create the deployer"
deadline=$((SECONDS + timeout))
until oc get deployment node-agent-deployer --namespace "$namespace" >/dev/null 2>&1; do
  if ((SECONDS >= deadline)); then
    oc get catalogsource,subscription,installplan,pods --namespace "$namespace" || true
    exit_with_error "OLM did not create the deployer; see docs/troubleshooting.md"
  fi
  sleep 2
done
"$propagator" status --namespace "$namespace" --deployment node-agent-deployer --node "$worker" --wait --timeout "${timeout}s"
echo "PASS: the agent runs on $worker, which is tainted $taint"
