//! `status`

use anyhow::Result;
use facts::volume::Role;
use model::drain::Phase;

use super::client::Client;
use super::output::{Output, spoken, table};
use crate::report::status::{DrainStatus, HoldState, Source, Status};

pub fn run(client: &Client, out: Output) -> Result<()> {
    let status = client.status()?;
    out.show(&status, || describe(&status))
}

fn describe(status: &Status) -> String {
    let Status { version, node, orchestrator, mode, processes, .. } = status;
    let managed = || status.volumes.iter().filter(|volume| volume.role == Role::Managed);
    let gone = managed().filter(|volume| volume.verdict.is_gone()).count();
    let others = status.volumes.len() - managed().count();
    let source =
        if processes.source == Source::Ebpf { "followed by eBPF" } else { "read from /proc" };

    let mut rows = vec![
        ("Daemon", format!("{version} on {node}, {orchestrator} orchestrator, {mode} mode")),
        ("Hold", hold(status)),
        ("Volumes", format!("{} managed ({gone} gone), {others} left alone", managed().count())),
        (
            "Processes",
            format!("{}, {source}, {} events lost", processes.count, processes.counts.lost),
        ),
    ];
    rows.extend(status.listen.map(|address| ("Metrics", format!("http://{address}/metrics"))));
    rows.extend(status.previous_shutdown.iter().map(|it| ("Last boot", it.to_string())));
    for drain in status.drain.iter().chain(&status.volume_drains) {
        rows.push(("Drain", headline(drain)));
        rows.extend(drain.gates.iter().map(|gate| ("", format!("{:<7}  {gate}", gate.state))));
        rows.extend(drain.forced.iter().map(|it| ("Forced", it.to_string())));
    }
    rows.extend(status.problems.iter().map(|problem| ("Problem", problem.clone())));
    table(rows.into_iter().map(|(label, text)| [label.to_owned(), text]))
}

fn hold(status: &Status) -> String {
    let hold = &status.hold;
    let meaning = match hold.state {
        HoldState::Armed => format!("a shutdown waits for up to {}", spoken(hold.deadline_seconds)),
        HoldState::Holding => "`hurry` or `bypass --reason WHY` ends this early".to_owned(),
        HoldState::Released => "the machine is going down".to_owned(),
        HoldState::Bypassed => {
            format!("{}; `resume` arms it", hold.bypass_reason.as_deref().unwrap_or_default())
        }
        HoldState::Observing | HoldState::Unarmed => "a shutdown will not wait".to_owned(),
    };
    format!("{}: {meaning}", hold.state)
}

pub fn headline(drain: &DrainStatus) -> String {
    let trigger = drain
        .target
        .as_ref()
        .map_or_else(|| drain.trigger.to_string(), |it| format!("drain of {it}"));
    match &drain.phase {
        Phase::Draining | Phase::Publishing { .. } => {
            let (elapsed, left) =
                (spoken(drain.seconds_elapsed.floor()), spoken(drain.seconds_left.ceil()));
            format!("{trigger} under way for {elapsed}, {left} left")
        }
        Phase::Ended { outcome } => format!("{trigger} ended: {outcome}"),
        Phase::Resuming => "being undone".to_owned(),
        Phase::ResumeFailed { reason } => format!("could not be undone: {reason}"),
    }
}
