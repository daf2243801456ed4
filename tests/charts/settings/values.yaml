# The name under which the cluster reports.
cluster: main
region: ""
level: info
mode: push
token: ""
encodedKey: ""
logs: false
hostAccess: false
port: 8080
workers: 2
interval: 30s
greeting: hello
rules: ""
secretType: Opaque
tags: []
extraArgs: []
pipeline: {batch: 10}
podLabels: {}
resources: {}
volumes: []

# These cannot be settings.
tag: "1.0"
runAsUser: 1000
accountName: agent
shard: a
bufferSize: 100
certificates: false
unused: x
verbatimText: a
