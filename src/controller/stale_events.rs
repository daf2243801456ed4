//! Detects watch events that predate this process's last write of an object.
//!
//! The response to a write can arrive before the events for older versions. Handling a stale event would repeat the
//! write.

#[derive(Debug, Default)]
pub struct StaleEventFilter {
    /// `None` if there is no known `resourceVersion`, or it is not a number.
    known_version: Option<u128>,
    is_watch_interrupted: bool,
}

impl StaleEventFilter {
    /// Sets the `resourceVersion` that events are compared with. With `None`, no event is stale.
    pub fn set_known_version(&mut self, resource_version: Option<&str>) {
        self.known_version = resource_version.and_then(|version| version.parse().ok());
    }

    pub fn mark_watch_interrupted(&mut self) {
        self.is_watch_interrupted = true;
    }

    /// Must be called for each event, before [`Self::is_stale`]. The first event after an interruption is
    /// accepted whatever its version, because a restore of etcd lowers versions.
    pub fn record_event(&mut self) {
        if std::mem::take(&mut self.is_watch_interrupted) {
            self.known_version = None;
        }
    }

    /// Whether `resource_version` is older than the known version. False if either version is not numeric.
    pub fn is_stale(&self, resource_version: &str) -> bool {
        matches!((resource_version.parse::<u128>(), self.known_version), (Ok(version), Some(known)) if version < known)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_numerically_lower_version_is_stale() {
        let mut filter = StaleEventFilter::default();
        assert!(!filter.is_stale("9"));
        filter.set_known_version(Some("10"));
        assert_eq!(["9", "10", "11", "opaque"].map(|version| filter.is_stale(version)), [true, false, false, false]);
    }

    #[test]
    fn interruption_disables_the_filter_from_the_next_event_until_the_next_write() {
        let mut filter = StaleEventFilter::default();
        filter.set_known_version(Some("10"));
        filter.mark_watch_interrupted();
        assert!(filter.is_stale("5"));
        filter.record_event();
        assert!(!filter.is_stale("5"));
        filter.set_known_version(Some("6"));
        filter.record_event();
        assert!(filter.is_stale("5"));
    }
}
