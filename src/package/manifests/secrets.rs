//! Rejects Secrets that contain a private key or a password, because a bundle is public and all installations share it.

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use serde_json::Value;

use crate::{
    error::{InputError, reject},
    object::{Json, ObjectId},
    package::{
        builder::BundleBuilder,
        findings::{FindingId, Findings},
        packaged_sidecar::{ALLOWED_SECRETS_ANNOTATION, BundleContents, PackagedSidecar},
    },
    render::{references, references::TextSegment, substitute::expand_slots},
    values::ChartSettings,
};

fn format_remediation(secret: &Value) -> String {
    format!(
        "create the Secret on the cluster, manually or at runtime, or pass --allow-secret {} to package",
        secret.get_name()
    )
}

pub fn reject_shared_secrets(builder: &mut BundleBuilder<'_>) -> Result<(), InputError> {
    builder
        .stored_options
        .entry(ALLOWED_SECRETS_ANNOTATION)
        .or_default()
        .extend(builder.options.allowed_secrets.iter().cloned());
    let allowed_names: Vec<&str> = builder.iter_option_values(ALLOWED_SECRETS_ANNOTATION).collect();
    for object in builder.iter_objects().chain(builder.output.iter_objects().map(|(_, object)| object)) {
        if let Some(message) = describe_shared_secret(object, &allowed_names, &builder.chart_settings) {
            reject!("{message}; {}", format_remediation(object));
        }
    }
    Ok(())
}

pub fn check_shared_secrets(sidecar: &PackagedSidecar<'_>, contents: &BundleContents, findings: &mut Findings) {
    let allowed_names: Vec<&str> = sidecar.iter_option_values(ALLOWED_SECRETS_ANNOTATION).collect();
    let manifests = contents.manifests.iter().map(|manifest| (sidecar.config_map.0, &manifest.object));
    for (file, object) in manifests.chain(sidecar.bundle.iter_objects()) {
        if let Some(message) = describe_shared_secret(object, &allowed_names, &contents.renderer.chart_settings) {
            findings.add_finding(FindingId::SharedSecret, file, message, format_remediation(object));
        }
    }
}

/// Returns a message if `object` is a Secret that contains a credential and is not in `allowed_names`. The message
/// includes the key and the credential type, but never the value.
fn describe_shared_secret(object: &Value, allowed_names: &[&str], settings: &ChartSettings) -> Option<String> {
    if !ObjectId::from_object(object).is_secret() || allowed_names.contains(&object.get_name()) {
        return None;
    }
    // The default of a setting is shipped like a literal value.
    let mut object = object.clone();
    expand_slots(&mut object, &settings.to_default_values()).ok()?;
    let decode_base64 = |text: &str| match BASE64.decode(text.replace(['\n', '\r'], "")) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(_) => text.to_owned(),
    };
    let data = object["data"].iter_fields().map(|(key, value)| (key, decode_base64(value.as_text())));
    let string_data = object["stringData"].iter_fields().map(|(key, value)| (key, value.as_text().to_owned()));
    let (key, credential_type) =
        data.chain(string_data).find_map(|(key, text)| Some((key, detect_credential(key, &text)?)))?;
    Some(format!(
        "the Secret {} contains {credential_type} in {key}, which all installations would share",
        object.get_name()
    ))
}

fn detect_credential(key: &str, text: &str) -> Option<&'static str> {
    if text.contains("PRIVATE KEY") {
        Some("a private key")
    } else if (is_credential_name(key) && is_hardcoded_value(text))
        || has_credential_setting(text)
        || has_url_password(text)
    {
        Some("a password or key")
    } else {
        None
    }
}

/// Returns whether `text` contains a hardcoded credential in the form `NAME: VALUE` or `NAME=VALUE`.
fn has_credential_setting(text: &str) -> bool {
    // Remove the braces of `${NAME}`, which would separate a setting from its value.
    let text = text.replace("${", "$");
    text.split(['\n', ',', '{', '&', ';']).filter_map(|setting| setting.split_once([':', '='])).any(|(name, value)| {
        is_credential_name(name) && is_hardcoded_value(value.trim_end_matches(['}', '"', '\'', ' ']))
    })
}

/// Returns whether `text` contains a hardcoded password in the form `SCHEME://USER:PASSWORD@HOST`.
fn has_url_password(text: &str) -> bool {
    let authorities = text.split("://").skip(1).filter_map(|remainder| remainder.split(['/', ' ', '\n']).next());
    authorities
        .filter_map(|authority| authority.rsplit_once('@'))
        .any(|(user_info, _)| user_info.split_once(':').is_some_and(|(_, password)| is_hardcoded_value(password)))
}

fn is_credential_name(name: &str) -> bool {
    let name = name.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_ascii_lowercase();
    let suffixes = "password passwd pass passphrase pwd secret token key credential credentials auth p12 pfx jks";
    !name.contains("pub") && suffixes.split(' ').any(|suffix| name.ends_with(suffix))
}

/// Returns `false` if `value` is empty, a boolean, null, or a reference to a variable that each installation sets.
fn is_hardcoded_value(value: &str) -> bool {
    let value = value.trim_matches(|c: char| c.is_whitespace() || "\"'".contains(c));
    let is_variable = matches!(references::split_segments(value)[..], [TextSegment::Reference(reference)]
        if !reference.name.contains(|c: char| c.is_ascii_lowercase()));
    !is_variable && !["", "true", "false", "null", "}"].contains(&value)
}

#[cfg(test)]
mod tests {
    use crate::package::manifests::secrets::detect_credential;

    #[test]
    fn credentials_are_distinguished_from_other_settings() {
        for (key, text, is_credential) in [
            ("ca.pem", "-----BEGIN EC PRIVATE KEY-----", true),
            ("admin-password", "hunter2", true),
            ("API_KEY", "1234", true),
            ("config.yaml", "user: a\npassword: b\n", true),
            (".dockerconfigjson", r#"{"auths":{"example.com":{"auth":"YTpi"}}}"#, true),
            ("url", "postgres://user:hunter2@db/name", true),
            ("tls.key", "", false),
            ("password", "${PASSWORD}", false),
            ("config.json", r#"{"password": "${PASSWORD}"}"#, false),
            ("tls.crt", "-----BEGIN CERTIFICATE-----\nYQ==\n", false),
            ("public-key", "AAAA", false),
            ("config.yaml", "auth:\n  password: ''\n  token_file: /token\nurl: https://example.com:443/a@b", false),
        ] {
            assert_eq!(detect_credential(key, text).is_some(), is_credential, "{key}: {text}");
        }
    }
}
