schema: olm.package
name: node-agent
defaultChannel: alpha
---
schema: olm.channel
package: node-agent
name: alpha
entries:
- name: node-agent.v0.1.0
---
schema: olm.bundle
package: node-agent
name: node-agent.v0.1.0
image: example.com/node-agent-bundle:0.1.0
properties:
- type: olm.package
  value: {packageName: node-agent, version: 0.1.0}
relatedImages:
- {name: bundle, image: "example.com/node-agent-bundle:0.1.0"}
- {name: agent, image: "example.com/node-agent:0.1.0"}
- {name: toleration-propagator, image: "example.com/toleration-propagator:0.3.0"}
