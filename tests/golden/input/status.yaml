# Input of `status -f`.
{apiVersion: v1, kind: Namespace, metadata: {name: logs}}
---
{apiVersion: v1, kind: Node, metadata: {name: plain}}
---
{apiVersion: v1, kind: Node, metadata: {name: tainted}, spec: {taints: [{key: gpu, value: "yes", effect: NoSchedule}]}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
  namespace: logs
  uid: agent
  generation: 1
  ownerReferences: [{apiVersion: example.com/v1, kind: Thing, name: owner, uid: owner, controller: true}]
spec: {template: {spec: {}}}
status: {observedGeneration: 1, currentNumberScheduled: 1}
