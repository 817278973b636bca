//! Asks the operator's command whether a machine is off.

use std::time::Duration;

use facts::text::{Text, one_line};
use facts::words;
use support::hook::Call;

use crate::fence::record::Machine;

const TIMEOUT: Duration = Duration::from_secs(10);
const OFF: [&str; 4] = ["stopped", "terminated", "shelved", "deleted"];

words! {
    Power {
        Off = "off",
        /// Running, on its way somewhere, paused, not found, or anything else.
        NotOff = "not-off",
        Failed = "failed",
    }
}

/// The answer, and a clause that tells it.
pub async fn ask(command: &[String], machine: &Machine, suspended: bool) -> (Power, String) {
    if machine.instance.is_empty() {
        return (Power::Failed, "it has no instance id to ask about".to_owned());
    }
    let variables =
        vec![("NODE", machine.name.clone().into()), ("INSTANCE", machine.instance.clone().into())];
    match (Call { command, variables, input: String::new(), timeout: Some(TIMEOUT), quiet: false })
        .ask()
        .await
    {
        Ok((status, answer)) if status.success() => read(&answer, &machine.instance, suspended),
        Ok((status, _)) => (Power::Failed, format!("the power command ended with {status}")),
        Err(error) => (Power::Failed, one_line(error)),
    }
}

/// One line: the instance's id, and its state.
pub(super) fn read(answer: &str, instance: &str, suspended: bool) -> (Power, String) {
    match answer.trim().split_once(char::is_whitespace) {
        Some((about, state)) if about == instance => {
            let state = state.trim().to_lowercase();
            // A machine that hibernates is off, and wakes with its volumes mounted.
            let is_off = if suspended { state == "deleted" } else { OFF.contains(&state.as_str()) };
            let power = if is_off { Power::Off } else { Power::NotOff };
            (
                power,
                format!(
                    "the power command calls it {:?}",
                    Text::new(state.chars().take(60).collect::<String>())
                ),
            )
        }
        _ => (Power::Failed, "the power command's answer is not about this instance".to_owned()),
    }
}
