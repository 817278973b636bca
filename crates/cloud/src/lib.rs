//! Reads a cloud's termination notices from its metadata service, and acknowledges them.
//!
//! Every call blocks. It depends on `facts` and `support`. Begin with [`Provider`]. These items are
//! no public interface.

mod aws;
mod azure;
pub mod config;
mod gce;
mod http;
mod sigv4;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use anyhow::Result;

use config::{CloudConfig, ProviderKind};

/// An event that is further off than this drains nothing yet.
const HORIZON: Duration = Duration::from_secs(16 * 60);

/// The machine is going to be stopped, rebooted or taken away.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    /// A noun phrase, such as "a spot interruption".
    pub what: String,
    pub timing: Timing,
    /// What to acknowledge it by, if the platform waits for that and it names no other machine.
    pub receipt: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timing {
    At(SystemTime),
    /// The platform gives this long from when the notice first appears.
    Within(Duration),
    /// The platform waits, for a time that the notice does not say.
    Unstated,
    /// It is being carried out. That keeps a drain in force and begins none, since it may be the
    /// very reboot from which the machine has just come back.
    Begun,
}

pub trait Provider: Send + Sync {
    /// The notices that stand. An error says nothing about them. It may block for a few seconds.
    fn notices(&mut self) -> Result<Vec<Notice>>;

    /// Tells the platform that it need not wait any longer.
    fn acknowledge(&mut self, receipt: &str) -> Result<()>;
}

/// None if no provider is configured. `booted` is when this boot began.
pub fn provider(config: &CloudConfig, booted: SystemTime) -> Option<Box<dyn Provider>> {
    let endpoint =
        |usual: &str| config.endpoint.as_ref().map_or(usual.to_owned(), |it| it.0.clone());
    let metadata = http::Server::new(endpoint("http://169.254.169.254"));
    Some(match config.provider? {
        ProviderKind::Aws => Box::new(aws::Aws::new(metadata, config, booted)),
        ProviderKind::Gce => Box::new(gce::Gce::new(metadata)),
        ProviderKind::Azure => Box::new(azure::Azure::new(metadata)),
    })
}

fn is_near(at: SystemTime) -> bool {
    at <= SystemTime::now() + HORIZON
}

/// As in "Mon, 19 Sep 2016 18:29:47 GMT". The day's name may be missing.
fn mail_time(text: &str) -> Result<SystemTime> {
    Ok(jiff::fmt::rfc2822::DateTimeParser::new()
        .relaxed_weekday(true)
        .parse_timestamp(text)?
        .into())
}
