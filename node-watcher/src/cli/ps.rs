//! `ps`

use std::collections::BTreeMap;

use anyhow::Result;
use facts::process::Pid;
use facts::workload::Workload;
use model::process::Process;

use super::client::{Client, ClientError};
use super::output::Output;
use crate::daemon::protocol::{Question, Reply};

pub fn run(client: &Client, out: Output) -> Result<()> {
    let Reply::Processes(list) = client.ask(Question::Processes)? else {
        return Err(ClientError::Garbled.into());
    };
    out.show(&list, || {
        let mut groups: BTreeMap<Option<&Workload>, Vec<&Process>> = BTreeMap::new();
        for process in &list.processes {
            groups.entry(process.workload.as_deref()).or_default().push(process);
        }
        let mut lines = Vec::new();
        for (workload, processes) in groups {
            lines.push(workload.map_or("(no workload)".to_owned(), ToString::to_string));
            draw(&processes, &mut lines);
        }
        lines.join("\n")
    })
}

/// Each process below its parent, if that is in the same workload.
fn draw(processes: &[&Process], lines: &mut Vec<String>) {
    let mut children: BTreeMap<Pid, Vec<&Process>> =
        processes.iter().map(|it| (it.pid, Vec::new())).collect();
    let mut stack: Vec<(&Process, usize)> = Vec::new();
    for process in processes.iter().rev() {
        match children.get_mut(&process.parent) {
            Some(siblings) => siblings.push(process),
            None => stack.push((process, 0)),
        }
    }
    while let Some((process, depth)) = stack.pop() {
        lines.push(format!("{:>9}  {}{}", process.pid, "  ".repeat(depth.min(40)), process.name));
        stack.extend(children[&process.pid].iter().map(|child| (*child, depth + 1)));
    }
}
