registry: example.com
agent:
  tag: 1.0.0
collector:
  tag: 1.0.0
# The lowest severity that the agent sends.
level: info
# The name that the agent adds to each log record.
cluster: ""
