//! Configures logging to stderr.

use std::{
    env,
    io::{IsTerminal, stderr},
};

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Layer,
    filter::Targets,
    fmt::{self, writer::BoxMakeWriter},
    layer::SubscriberExt,
};

use crate::flags::LogFormat;

const MAX_BUFFERED_LINES: usize = 1024;

/// Installs the global log subscriber. `with_timestamps` is for `run`, whose log is stored and read later.
///
/// With `is_non_blocking`, a background thread writes the log, and lines are dropped while the buffer is full. Dropping
/// the returned guard flushes the buffer.
pub fn init_logging(format: LogFormat, with_timestamps: bool, is_non_blocking: bool) -> Option<WorkerGuard> {
    let requested_level =
        env::var("PROPAGATOR_LOG").ok().filter(|level| !level.is_empty()).map(|level| level.parse::<LevelFilter>());
    // Errors are always logged, so that no failure is silent. Logs of dependencies are disabled, because they include
    // API server responses, which can contain Secret data.
    let level = requested_level.clone().and_then(Result::ok).unwrap_or(LevelFilter::INFO).max(LevelFilter::ERROR);
    let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let uses_color = stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
    let (writer, guard) = if is_non_blocking {
        let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(MAX_BUFFERED_LINES).finish(stderr());
        (BoxMakeWriter::new(writer), Some(guard))
    } else {
        (BoxMakeWriter::new(stderr), None)
    };
    let layer = fmt::layer().with_writer(writer).with_target(false).with_ansi(uses_color).log_internal_errors(false);
    let layer = match format {
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
        LogFormat::Text if with_timestamps => layer.boxed(),
        LogFormat::Text => layer.without_time().boxed(),
    };
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer).with(filter));
    // `PROPAGATOR_LOG` can be set by the Subscription, so an invalid value must not stop the sidecar.
    if let Some(Err(_)) = requested_level {
        tracing::warn!("invalid PROPAGATOR_LOG: expected error, warn, info, debug or trace; using info");
    }
    guard
}
