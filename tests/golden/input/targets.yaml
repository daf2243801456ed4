# Every key of a targets file, every selection and location, and every step of a field path.
- {kind: ConfigMap, name: target, key: TOLERATIONS, startWith: []}
- {kind: DaemonSet, namespace: golden-settings, selector: "a=b,c in (d)"}
- {kind: StatefulSet, name: "*"}
- {kind: Deployment, name: absent, env: FIRST}
- kind: Deployment
  name: absent
  env: SECOND
  container: main
  startWith: ["a=b:NoSchedule", {key: c, operator: Exists, effect: NoExecute, tolerationSeconds: 5}]
- {apiVersion: operators.coreos.com/v1alpha1, kind: Subscription, name: absent, field: "spec.a?.b[0].c[*].*.tolerations"}
- {kind: ConfigMap, name: absent, key: "quote\" apostrophe' backslash\\ tab\t escape\e nbsp\u00a0 \u00e9"}
