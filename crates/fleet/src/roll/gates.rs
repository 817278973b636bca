//! The operator's commands that have to pass before and after each node.

use facts::text::one_line;
use support::hook::Call;

use super::state::{Roll, Slot, Step};

/// Each is a line of shell, as the operator typed it. What it is told comes by its environment.
#[derive(Clone, Default)]
pub struct Gates {
    pub before: Option<String>,
    pub after: Option<String>,
}

impl Gates {
    /// Why the slot's gate is shut.
    pub async fn objection(&self, roll: &Roll, slot: &Slot) -> Option<String> {
        let (is_due, line) = match slot.step {
            Step::After => (roll.roll_options.has_after, &self.after),
            _ => (roll.roll_options.has_before, &self.before),
        };
        let Some(line) = line else {
            return is_due.then(|| format!("waits for `roll resume --{} COMMAND`", slot.step));
        };
        let variables = vec![
            ("EVENT", slot.step.word().into()),
            ("ACTION", roll.roll_options.action.word().into()),
            ("NODE", slot.name.clone().into()),
            ("NODE_ID", slot.id.clone().into()),
        ];
        // A hook runs in /, and the operator's paths may be relative.
        let command = ["sh", "-c", &format!("cd \"$0\" || exit\n{line}")].map(str::to_owned);
        let here = std::env::current_dir().unwrap_or("/".into()).display().to_string();
        let command = [&command[..], &[here]].concat();
        let call = Call {
            command: &command,
            variables,
            timeout: Some(roll.roll_options.timeout),
            ..Call::default()
        };
        let reason = match call.ask().await {
            Ok((status, _)) if status.success() => return None,
            Ok((status, said)) => said.lines().last().map_or(status.to_string(), one_line),
            Err(error) => one_line(error),
        };
        Some(format!("--{} has not passed: {reason}", slot.step))
    }
}
