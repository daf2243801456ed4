//! Errors of cluster operations, and their messages with sensitive values redacted.

use std::{collections::BTreeSet, error::Error, fmt};

use kube::{core::Status, runtime::watcher};

use crate::object::redact::Redactor;

/// Substrings with which the API server, and common CEL validation rules, report an immutable field.
const IMMUTABLE_FIELD_PATTERNS: [&str; 8] = [
    "immutable",
    "not change",
    "not be changed",
    "not be updated",
    "not be modified",
    "updates to ",
    "not add or remove",
    "not be less than previous",
];

/// The maximum number of attempts at one write. Each conflict means that another writer has succeeded, so this is also
/// the number of concurrent writers that is supported.
pub const MAX_CONFLICTS: usize = 50;

const MAX_MESSAGE_CHARS: usize = 700;

#[derive(Debug, Clone)]
pub enum ApiError {
    /// The API server responded with an error status.
    Response(Box<Status>),
    /// No valid response was received.
    Unreachable(String),
    /// A client-side check failed with a non-retryable error.
    Rejected(String),
    /// A request that a client-side check depends on failed with a transient error.
    CheckUnavailable(String),
    /// The API server accepted a write, but ignored the change to the named field.
    ImmutableField(String),
    /// A read shows that the `resourceVersion` that a write was planned on is outdated.
    ObjectChanged,
    /// A write conflicted [`MAX_CONFLICTS`] times.
    TooManyConflicts,
}

impl ApiError {
    pub fn from_rejection(message: &str) -> Self {
        Self::Rejected(message.to_owned())
    }

    fn get_status(&self) -> Option<&Status> {
        if let Self::Response(status) = self { Some(status) } else { None }
    }

    fn has_status_code(&self, code: u16) -> bool {
        self.get_status().is_some_and(|status| status.code == code)
    }

    pub fn is_forbidden(&self) -> bool {
        self.has_status_code(403)
    }

    /// Whether RBAC denied the request, as opposed to an admission plugin rejecting the object.
    pub fn is_permission_denied(&self) -> bool {
        self.is_forbidden() && parse_missing_permission(self.get_message()).is_some()
    }

    pub fn is_scc_denied(&self) -> bool {
        self.is_forbidden() && self.get_message().contains("against any security context constraint")
    }

    pub fn is_over_quota(&self) -> bool {
        self.is_forbidden() && self.get_message().contains("exceeded quota: ")
    }

    /// Whether the request failed because a dependency called `name`, such as a Namespace or ServiceAccount, is
    /// missing.
    pub fn is_missing_dependency(&self, name: &str) -> bool {
        let patterns = [format!("\"{name}\" not found"), format!("with name {name} was found")];
        patterns.iter().any(|pattern| self.get_message().contains(pattern))
    }

    fn get_message(&self) -> &str {
        match self {
            Self::Response(status) => &status.message,
            Self::Rejected(message) | Self::CheckUnavailable(message) => message,
            Self::Unreachable(_) | Self::ImmutableField(_) | Self::ObjectChanged | Self::TooManyConflicts => "",
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.has_status_code(404)
    }

    pub fn is_conflict(&self) -> bool {
        self.has_status_code(409) || matches!(self, Self::ObjectChanged)
    }

    /// Whether the `resourceVersion` of a watch has expired (410 Gone). This is routine, and the watcher relists.
    pub fn is_expired(&self) -> bool {
        self.has_status_code(410)
    }

    /// Whether a 404 refers to the kind itself, as opposed to a Namespace or Role that the object references.
    pub fn is_unserved(&self) -> bool {
        self.is_not_found()
            && self
                .get_status()
                .and_then(|status| status.details.as_ref())
                .is_none_or(|details| details.name.is_empty())
    }

    /// Whether a retry of the same request can succeed. An unknown field or an invalid quantity also returns HTTP 500, but is
    /// not transient.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Response(status) => {
                matches!(status.code, 401 | 408..=410 | 429 | 500..)
                    && !["typed patch object", "illegal base64", "quantities must match", "unable to parse quantity"]
                        .iter()
                        .any(|pattern| status.message.contains(pattern))
            }
            Self::Unreachable(_) | Self::CheckUnavailable(_) | Self::ObjectChanged | Self::TooManyConflicts => true,
            Self::Rejected(_) | Self::ImmutableField(_) => false,
        }
    }

    /// The fields that the API server reports as invalid.
    pub fn iter_invalid_fields(&self) -> impl Iterator<Item = &str> {
        let causes = if self.has_status_code(422) { Some(self.iter_causes()) } else { None };
        causes.into_iter().flatten().map(|(field, _)| field)
    }

    pub fn is_immutable(&self) -> bool {
        if matches!(self, Self::ImmutableField(_)) {
            return true;
        }
        self.has_status_code(422)
            && self.iter_causes().any(|(_, message)| {
                IMMUTABLE_FIELD_PATTERNS.iter().any(|pattern| strip_echoed_value(message).contains(pattern))
            })
    }

    /// Iterates over the distinct `(field, message)` causes. Kubernetes 1.30 returns every cause twice.
    fn iter_causes(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut unique_causes = BTreeSet::new();
        let causes = self
            .get_status()
            .and_then(|status| status.details.as_ref())
            .into_iter()
            .flat_map(|details| &details.causes);
        causes
            .filter(|cause| !cause.field.is_empty())
            .map(|cause| (cause.field.as_str(), cause.message.as_str()))
            .filter(move |cause| unique_causes.insert(*cause))
    }

    /// Formats each field and reason, without the values that the API server echoes. A webhook's message has no fixed
    /// format, so `redactor` is applied to the entire text.
    pub fn format_message(&self, redactor: &Redactor) -> String {
        let status = match self {
            Self::Unreachable(cause) => return format!("the API server is unreachable: {cause}"),
            Self::Rejected(message) | Self::CheckUnavailable(message) => {
                return truncate_message(redactor.redact_text(message));
            }
            Self::ImmutableField(field) => return format!("{field}: field is immutable"),
            Self::ObjectChanged => return "the object was modified by another writer".to_owned(),
            Self::TooManyConflicts => return format!("update failed after {MAX_CONFLICTS} resourceVersion conflicts"),
            Self::Response(_) if self.is_unserved() => return "the cluster does not serve this kind".to_owned(),
            Self::Response(status) => status,
        };
        if self.is_forbidden()
            && let Some(rule) = parse_missing_permission(&status.message)
        {
            return rule;
        }
        let causes: Vec<_> = self
            .iter_causes()
            .map(|(field, message)| format!("{field}: {}", strip_echoed_value(&redactor.redact_text(message))))
            .collect();

        let text = if causes.is_empty() {
            let redacted = redactor.redact_text(&status.message);
            let lines: Vec<_> =
                redacted.lines().map(|line| line.split(", got ").next().unwrap_or_default().trim()).collect();
            format!("{} (HTTP {})", lines.join(" "), status.code)
        } else {
            causes.join("; ")
        };
        truncate_message(text)
    }
}

fn truncate_message(text: String) -> String {
    match text.char_indices().nth(MAX_MESSAGE_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// A failed write, with its user-facing message and its retry classification.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    /// The error message, with sensitive values redacted.
    pub message: String,
    /// Whether the error is non-transient, so that an immediate retry would fail too.
    pub is_rejected: bool,
}

impl Failure {
    pub fn from_api_error(error: &ApiError, redactor: &Redactor) -> Self {
        Self { message: error.format_message(redactor), is_rejected: !error.is_transient() && !error.is_unserved() }
    }
}

/// Redacts nothing, so use `Display` only for requests that contain no sensitive values.
impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format_message(&Redactor::default()))
    }
}

/// Removes the value from `Invalid value: <value>: <reason>`, and drops subsequent lines, which contain a diff.
fn strip_echoed_value(message: &str) -> String {
    let stripped = match message.split_once(": ") {
        Some((reason @ ("Invalid value" | "Unsupported value" | "Duplicate value" | "Not found"), rest)) => {
            format!("{reason}{}", skip_value(rest))
        }
        _ => message.to_owned(),
    };
    stripped.lines().next().unwrap_or_default().to_owned()
}

/// Skips a leading value in JSON or Go syntax: returns `text` from the first colon outside all quotes and brackets.
fn skip_value(text: &str) -> &str {
    let mut depth = 0_i32;
    let mut is_quoted = false;
    let mut is_escaped = false;
    for (offset, character) in text.char_indices() {
        match character {
            _ if is_escaped => is_escaped = false,
            '\\' if is_quoted => is_escaped = true,
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            '{' | '[' | '(' => depth += 1,
            '}' | ']' | ')' => depth -= 1,
            ':' if depth == 0 && text[offset..].starts_with(": ") => return &text[offset..],
            _ => {}
        }
    }
    ""
}

/// Formats the missing RBAC rule from a `message` such as `User "u" cannot list resource "r" in API group "g" in the
/// namespace "n"`.
fn parse_missing_permission(message: &str) -> Option<String> {
    let (prefix, rest) = message.split_once(" cannot ")?;
    let (verb, rest) = rest.split_once(" resource \"")?;
    let (resource, rest) = rest.split_once("\" in API group \"")?;
    let (group, scope) = rest.split_once('"')?;
    let user = prefix.rsplit("forbidden: ").next()?;
    Some(format!(
        "forbidden: {user} is missing the RBAC rule {{apiGroups: [\"{group}\"], resources: [{resource}], verbs: [{verb}]}}{scope}"
    ))
}

/// Formats the innermost source of `error`, which has the specific cause, such as "connection refused".
pub(super) fn format_root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Response(status),
            kube::Error::BuildRequest(error) => Self::from_rejection(&error.to_string()),
            kube::Error::SerdeError(_) => Self::Unreachable("the response body is not the expected JSON".to_owned()),
            other => Self::Unreachable(format_root_cause(&other)),
        }
    }
}

impl From<watcher::Error> for ApiError {
    fn from(error: watcher::Error) -> Self {
        use watcher::Error::{InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed};
        match error {
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
            WatchError(status) => Self::Response(status),
            NoResourceVersion => Self::from_rejection("cannot watch this kind: the response has no resourceVersion"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn echoed_value_is_stripped_regardless_of_content() {
        for (message, expected) in [
            (r#"Invalid value: "a\": b": must be a number"#, "Invalid value: must be a number"),
            (r#"Invalid value: {"env":[{"value":"x}: y"}]}: field is immutable"#, "Invalid value: field is immutable"),
            (
                r#"Invalid value: core.Pod{Env:(*core.Env)(nil), V:"p: w"}: field is immutable"#,
                "Invalid value: field is immutable",
            ),
            (r#"Duplicate value: "a: b""#, "Duplicate value"),
            (
                "Forbidden: pod updates may not change fields\n- \"value\": \"old\"",
                "Forbidden: pod updates may not change fields",
            ),
        ] {
            assert_eq!(strip_echoed_value(message), expected);
        }
    }
}
