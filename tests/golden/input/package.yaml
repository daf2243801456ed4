# Input of `package`.
{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: agent}, spec: {template: {spec: {containers: [{name: main, image: "example.com/agent:1"}]}}}}
---
{apiVersion: v1, kind: Secret, metadata: {name: token}, stringData: {key: value}}
---
{apiVersion: example.com/v1, kind: Thing, metadata: {name: thing}, spec: {image: "example.com/text:1"}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
