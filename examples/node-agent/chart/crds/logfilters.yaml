apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: logfilters.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {kind: LogFilter, plural: logfilters}
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        description: The lines that the agent drops.
        type: object
        properties:
          spec:
            type: object
            properties:
              pattern: {type: string}
