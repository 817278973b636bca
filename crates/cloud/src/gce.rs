//! Compute Engine's metadata server. It waits for no acknowledgement.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use facts::text::one_line;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Method;

use crate::http::{Answer, Server, TIMEOUT};
use crate::{Notice, Provider, Timing};

/// How long a change of `preempted` is waited for, before `maintenance-event` is read again.
const POLL: Duration = Duration::from_secs(4);
const PREEMPTION: Duration = Duration::from_secs(30);
/// A minute, less the time for which it may have gone unread.
const MAINTENANCE: Duration = Duration::from_secs(55);

pub struct Gce {
    metadata: Server,
    /// That of the last answer that said "not preempted".
    etag: Option<String>,
    /// The last moment at which the machine is known not to have been preempted.
    safe_at: Option<SystemTime>,
}

impl Gce {
    pub fn new(metadata: Server) -> Self {
        Self { metadata, etag: None, safe_at: None }
    }

    fn get(&self, key: &str, timeout: Duration) -> Result<Answer> {
        let path = format!("/computeMetadata/v1/instance/{key}");
        let answer = self.metadata.send(
            Method::GET,
            &path,
            &[("metadata-flavor", "Google")],
            "",
            timeout,
        )?;
        answer.text()?;
        ensure!(
            answer.headers.get("metadata-flavor").is_some_and(|it| it == "Google"),
            "this is not Compute Engine's metadata server"
        );
        Ok(answer)
    }

    fn is_preempted(&mut self) -> Result<bool> {
        let wait = self.etag.take().map(|etag| {
            format!(
                "?wait_for_change=true&timeout_sec={}&last_etag={}",
                POLL.as_secs(),
                utf8_percent_encode(&etag, NON_ALPHANUMERIC)
            )
        });
        let (asked, is_waiting) = (Instant::now(), wait.is_some());
        let answer = self.get(&format!("preempted{}", wait.unwrap_or_default()), POLL + TIMEOUT)?;
        let is_preempted = match answer.text()? {
            "TRUE" => true,
            "FALSE" => false,
            other => bail!("`preempted` is {:.40}", one_line(other)),
        };
        if !is_preempted {
            self.etag =
                answer.headers.get("etag").and_then(|it| Some(it.to_str().ok()?.to_owned()));
        }
        // A request that has waited has seen the very change. Otherwise it came between two requests.
        if !is_preempted || is_waiting && (Duration::from_secs(1)..POLL).contains(&asked.elapsed())
        {
            self.safe_at = Some(SystemTime::now());
        }
        Ok(is_preempted)
    }
}

impl Provider for Gce {
    fn notices(&mut self) -> Result<Vec<Notice>> {
        let notice = |what: &str, timing: Timing| {
            vec![Notice { what: what.to_owned(), timing, receipt: None }]
        };
        let preempted = self.is_preempted();
        if matches!(preempted, Ok(true)) {
            return Ok(notice(
                "a preemption",
                Timing::At(*self.safe_at.get_or_insert_with(SystemTime::now) + PREEMPTION),
            ));
        }
        // Compute Engine gives advance notice only to a machine that has read this very key.
        match self.get("maintenance-event", TIMEOUT)?.text()? {
            "TERMINATE_ON_HOST_MAINTENANCE" => {
                Ok(notice("a stop for host maintenance", Timing::Within(MAINTENANCE)))
            }
            _ => preempted.map(|_| Vec::new()),
        }
    }

    fn acknowledge(&mut self, _: &str) -> Result<()> {
        Ok(())
    }
}
