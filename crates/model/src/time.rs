//! The model's only notion of time.

use std::ops::{Add, Sub};
use std::time::Duration;

use facts::text::Text;
use serde::{Deserialize, Serialize};

const LONGEST_SPAN: Duration = Duration::from_secs(30 * 24 * 3600);

/// Nanoseconds since boot. It is not moved by clock changes, and outlives the daemon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BootTime(pub u64);

impl BootTime {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for BootTime {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)))
    }
}

impl Sub<Duration> for BootTime {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)))
    }
}

/// As people write one: in the configuration, on the command line, or on a workload.
pub fn duration(given: &str) -> Result<Duration, String> {
    let shown = Text::from(given);
    match humantime::parse_duration(given.trim()) {
        Ok(span) if span.is_zero() => Err("must be longer than zero".to_owned()),
        Ok(span) if span > LONGEST_SPAN => {
            Err(format!("{shown:?} is longer than 30 days (minutes are \"m\"; \"M\" is months)"))
        }
        Ok(span) => Ok(span),
        Err(_) => Err(format!("{shown:?} is not a duration such as \"90s\", \"5m\" or \"1h30m\"")),
    }
}

/// A span as people read it: tenths of a second while those matter, then whole seconds.
pub fn spoken(span: Duration) -> String {
    if span < Duration::from_secs(10) && span.subsec_nanos() != 0 {
        return format!("{:.1}s", span.as_secs_f64());
    }
    let rounded = Duration::from_secs(span.as_secs_f64().round() as u64);
    humantime::format_duration(rounded).to_string()
}

/// A span as JSON carries it: seconds, to the millisecond.
pub fn seconds(span: Duration) -> f64 {
    span.as_millis() as f64 / 1000.0
}
