apiVersion: v2
name: log-agent
version: 1.0.0
description: Reads each node's logs, and sends them to a collector.
home: https://example.com/log-agent
maintainers:
- name: Example
  email: support@example.com
