use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::{Value, json};

use super::*;
use crate::object::kinds::Resource;

const HELPERS: &str = r#"{{- define "pod" }}{{ toYaml .Values.shared.tolerations }}{{ end }}
{{- define "rebound" }}{{ toYaml .Values.tolerations }}{{ end }}"#;

/// Returns the selection for the DaemonSet `logs-agent`, which tolerates `own`, in a chart that also has a Deployment.
fn format_selection(source_path: &str, template: &str, values: &Value) -> String {
    let templates = [("templates/agent.yaml", template), ("templates/_helpers.tpl", HELPERS)]
        .map(|(name, text)| json!({"name": name, "data": BASE64.encode(text)}));
    let format_document = |path: &str, kind: &str| {
        format!("---\n# Source: logs/{path}\napiVersion: apps/v1\nkind: {kind}\nmetadata: {{name: logs-agent}}\n")
    };
    let manifest = format_document(source_path, "DaemonSet") + &format_document("templates/server.yaml", "Deployment");
    let release = json!({"name": "logs", "chart": {"templates": templates, "values": values}, "manifest": manifest});
    let release_values = ReleaseValues::from_json(release.to_string().as_bytes()).unwrap();
    let object =
        json!({"metadata": {"name": "logs-agent"}, "spec": {"template": {"spec": {"tolerations": [{"key": "own"}]}}}});
    let daemon_set = DaemonSet::from_object(&Resource::find_builtin_by_name("ds").unwrap(), object).unwrap();
    match release_values.select_key(&daemon_set.id, &daemon_set) {
        KeySelection::Key(key) => key.format_path(),
        KeySelection::Candidates(paths) => format!("one of {}", paths.join(" ")),
        KeySelection::NoSetting => "none".to_owned(),
    }
}

#[test]
fn a_key_is_selected_only_if_the_template_or_its_name_shows_it() {
    let own = json!({"tolerations": [{"key": "own"}]});
    let other = json!({"tolerations": [{"key": "other"}]});
    let empty = json!({"tolerations": []});
    let with_default = "{{ default .Values.global.tolerations .Values.node.tolerations }}";
    let relative = "{{ with .Values.pool }}{{ .tolerations }}{{ end }}";
    for (template, values, expected) in [
        ("{{ .Values.node.tolerations }}", json!({"agent": own, "node": empty}), "node.tolerations"),
        ("{{ $.Values.node.tolerations }}", json!({"agent": own}), "node.tolerations"),
        ("{{ .Values.node.tolerations }}", json!({"node": other}), "one of node.tolerations"),
        ("{{ tpl .Values.tolerations . }}", json!({"tolerations": "- key: own"}), "one of tolerations"),
        (with_default, json!({"global": empty, "node": empty}), "node.tolerations"),
        (with_default, json!({"global": own, "node": empty}), "one of global.tolerations node.tolerations"),
        ("{{ .Values.global.tolerations }}", json!({"global": own, "node": empty}), "global.tolerations"),
        (relative, json!({"pools": [{}, own], "server": own}), "one of pools[1].tolerations server.tolerations"),
        (r#"{{ include "pod" . }}"#, json!({"shared": {"tolerations": {}}, "agent": own}), "shared.tolerations"),
        (r#"{{ include "rebound" $context }}"#, json!({"a": empty, "b": own}), "one of a.tolerations b.tolerations"),
        (r#"{{ include "library" . }}"#, json!({"server": own, "agent": empty}), "agent.tolerations"),
        (relative, json!({"pool": own, "server": own}), "one of pool.tolerations server.tolerations"),
        ("tolerations: [{key: own}] {{/* .Values.tolerations */}}", empty.clone(), "none"),
        (
            "\nkind: Deployment\n{{ .Values.a.tolerations }}\n---\nkind: DaemonSet\n{{ .Values.b.tolerations }}",
            json!({"a": own, "b": empty}),
            "b.tolerations",
        ),
    ] {
        assert_eq!(format_selection("templates/agent.yaml", template, &values), expected, "{template}");
    }
    let values = json!({"tolerations": [], "global": empty, "exporter": empty});
    assert_eq!(format_selection("charts/exporter/templates/agent.yaml", "", &values), "exporter.tolerations");
}
