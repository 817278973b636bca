//! Azure's Scheduled Events. A machine is also told of its neighbours' events.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;
use ureq::http::Method;

use crate::http::{Answer, Server, TIMEOUT};
use crate::{Notice, Provider, Timing, is_near, mail_time};

const EVENTS: &str = "/metadata/scheduledevents?api-version=2020-07-01";
const NAME: &str = "/metadata/instance/compute/name?api-version=2021-02-01&format=text";
/// The first request turns the service on, which may take two minutes.
const FIRST_TIMEOUT: Duration = Duration::from_secs(130);

pub struct Azure {
    metadata: Server,
    name: Option<String>,
    has_answered: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Document {
    events: Vec<Event>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Event {
    event_id: String,
    event_type: String,
    event_status: String,
    resources: Vec<String>,
    #[serde(default)]
    not_before: String,
}

impl Azure {
    pub fn new(metadata: Server) -> Self {
        Self { metadata, name: None, has_answered: false }
    }

    fn send(&self, method: Method, path: &str, body: &str) -> Result<Answer> {
        let timeout = if self.has_answered { TIMEOUT } else { FIRST_TIMEOUT };
        self.metadata.send(
            method,
            path,
            &[("metadata", "true"), ("content-type", "application/json")],
            body,
            timeout,
        )
    }
}

impl Provider for Azure {
    fn notices(&mut self) -> Result<Vec<Notice>> {
        let name = match &self.name {
            Some(name) => name.clone(),
            None => self.send(Method::GET, NAME, "")?.text()?.to_owned(),
        };
        ensure!(!name.is_empty(), "the metadata service gives this machine no name");
        self.name = Some(name.clone());
        let Document { events } = self.send(Method::GET, EVENTS, "")?.json()?;
        self.has_answered = true;
        let is_ours = |resource: &String| resource.eq_ignore_ascii_case(&name);
        // A `Freeze` pauses the machine for seconds, and loses nothing.
        let stops_us = |it: &Event| {
            matches!(it.event_type.as_str(), "Reboot" | "Redeploy" | "Preempt" | "Terminate")
                && it.resources.iter().any(is_ours)
        };
        let mut notices = Vec::new();
        for event in events.into_iter().filter(stops_us) {
            let timing = match event.event_status.as_str() {
                "Scheduled" => Timing::At(mail_time(&event.not_before)?),
                // No machine comes back from these.
                _ if matches!(event.event_type.as_str(), "Preempt" | "Terminate") => {
                    Timing::Within(Duration::ZERO)
                }
                _ => Timing::Begun,
            };
            // An acknowledgement starts the event for every machine that it names.
            let is_ours_alone =
                event.resources.iter().all(is_ours) && matches!(timing, Timing::At(_));
            if !matches!(timing, Timing::At(at) if !is_near(at)) {
                let what = format!("a scheduled {}", event.event_type);
                notices.push(Notice {
                    what,
                    timing,
                    receipt: is_ours_alone.then_some(event.event_id),
                });
            }
        }
        Ok(notices)
    }

    fn acknowledge(&mut self, event: &str) -> Result<()> {
        let body = json!({ "StartRequests": [{ "EventId": event }] }).to_string();
        self.send(Method::POST, EVENTS, &body)?.text().map(drop)
    }
}
