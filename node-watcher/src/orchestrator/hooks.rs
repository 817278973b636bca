//! An autoscaler's two commands: the notice of termination, and the word that the node is drained.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use facts::Record;
use facts::text::Text;
use support::hook::Call;

use crate::config::HooksConfig;

/// Runs the notice command once. Returns the time left, if the machine is to be taken away.
pub async fn notice(hooks: &HooksConfig) -> Result<Option<Duration>> {
    let (status, answer) =
        Call { command: &hooks.notice, quiet: true, ..Call::default() }.ask().await?;
    status
        .success()
        .then(|| time_left(&answer, hooks.notice_deadline, SystemTime::now()))
        .transpose()
}

/// Anything else may be an error page, from a command that exits 0 whatever it gets.
fn time_left(answer: &str, usual: Duration, now: SystemTime) -> Result<Duration> {
    let answer = answer.trim();
    if answer.is_empty() {
        return Ok(usual);
    }
    let until =
        humantime::parse_rfc3339_weak(answer).map(|at| at.duration_since(now).unwrap_or_default());
    let left = until.ok().or(model::time::duration(answer).ok()).ok_or_else(|| {
        let start = Text::new(answer.chars().take(40).collect::<String>());
        anyhow!("it printed {start:?}, which is neither a duration nor a time in UTC")
    })?;
    // A clock that is ahead must not leave no time at all to unmount.
    Ok(left.max(Duration::from_secs(5)))
}

pub async fn on_drained(hooks: &HooksConfig, fact: &Record) -> Result<()> {
    let variables = vec![("EVENT", "drained".into()), ("NODE", fact.node.as_path().into())];
    let timeout = Some(Duration::from_secs(30));
    Call { command: &hooks.on_drained, variables, input: fact.to_line(), timeout, quiet: false }
        .run()
        .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_notice_gives_a_duration_a_time_or_nothing_and_an_error_page_is_none() {
        let now = humantime::parse_rfc3339("2030-01-01T00:00:00Z").unwrap();
        let left = |answer: &str| {
            time_left(answer, Duration::from_secs(90), now).ok().map(|it| it.as_secs())
        };
        assert_eq!(left("\n"), Some(90));
        assert_eq!(left("25s\n"), Some(25));
        assert_eq!(left("2030-01-01T00:02:00Z"), Some(120));
        assert_eq!(left("2029-01-01T00:00:00Z"), Some(5));
        assert_eq!(left("<html>404 Not Found"), None);
        assert_eq!(left("FALSE"), None);
    }
}
