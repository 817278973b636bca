//! `events`

use std::time::SystemTime;

use anyhow::Result;
use model::event::Event;
use serde::Serialize;

use super::client::Client;
use super::output::Output;
use crate::daemon::protocol::{Reply, Request};

#[derive(Serialize)]
struct Line {
    time: String,
    #[serde(flatten)]
    event: Event,
}

pub fn run(client: &Client, all: bool, out: Output) -> Result<()> {
    let mut replies = client.send(&Request::Events { all }, None)?;
    loop {
        match replies.receive()? {
            Reply::Event(event) => {
                let line = Line {
                    time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
                    event,
                };
                out.show(&line, || format!("{}  {}", line.time, line.event.message))?;
            }
            _ => eprintln!("Following the daemon's events."),
        }
    }
}
