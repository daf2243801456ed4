//! Renders a status report as text, JSON or Prometheus metrics.

pub mod fixes;
pub mod json;
pub mod metrics;
pub mod overview;
pub mod table;
pub mod text;
