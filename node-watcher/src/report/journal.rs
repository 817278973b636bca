//! Writes events to the journal, or to standard error when systemd did not start the daemon.

use std::os::fd::AsFd;

use model::event::{Event, EventKind};
use tracing::Level;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

pub fn init() {
    let journal =
        stderr_is_journal().then(tracing_journald::layer).and_then(Result::ok).map(|layer| {
            let priorities =
                PriorityMappings { info: Priority::Informational, ..PriorityMappings::new() };
            layer
                .with_field_prefix(None)
                .with_syslog_identifier("node-watcher".to_owned())
                .with_priority_mappings(priorities)
        });
    // On a terminal the message is enough: it names everything that the fields do.
    let message_only =
        tracing_subscriber::fmt::format::debug_fn(|out, field, value| match field.name() {
            "message" => write!(out, "{value:?}"),
            _ => Ok(()),
        });
    let plain = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let plain = journal.is_none().then(|| plain.fmt_fields(message_only));
    // The probes' own log lines arrive under the target "probes".
    let targets = Targets::new()
        .with_default(LevelFilter::ERROR)
        .with_targets([("node_watcher", LevelFilter::INFO), ("probes", LevelFilter::INFO)]);
    tracing_subscriber::registry().with(targets).with(journal).with(plain).init();
}

/// The variable alone is not enough: it is inherited by a daemon whose output goes elsewhere.
fn stderr_is_journal() -> bool {
    let stream = nix::sys::stat::fstat(std::io::stderr().as_fd());
    let stream = stream.map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

pub fn write(event: &Event) {
    let Some(id) = message_id(event.event) else { return };
    macro_rules! at {
        ($level:expr) => {
            tracing::event!(
                $level,
                MESSAGE_ID = id,
                NW_EVENT = event.event.word(),
                NW_VOLUME = event.volume.as_ref().map(tracing::field::display),
                NW_DEVICE = event.device.as_deref(),
                NW_VERDICT = event.verdict.map(|it| it.word()),
                NW_GATE = event.gate.as_ref().map(ToString::to_string),
                NW_OUTCOME = event.outcome.map(|outcome| outcome.word()),
                NW_SEQ = event.seq,
                "{}",
                event.message
            )
        };
    }
    use EventKind::*;
    match event.event {
        DrainUnfinished | ResumeFailed | FactLost | FreedWhileHeld => at!(Level::ERROR),
        Degraded | EventsLost | GateFailed | Hurried | Bypassed | PathLost | Signalled
        | TrafficCut | Forced | MappingsLeftClosed => {
            at!(Level::WARN)
        }
        _ => at!(Level::INFO),
    }
}

/// These never change: operators filter by them.
pub fn message_id(kind: EventKind) -> Option<&'static str> {
    Some(match kind {
        EventKind::Started => "7be34d22be69472ca70fd4d0571c69dd",
        EventKind::Reloading => "5f1d7c0ae3b94c6289a4d0b7c21e68f3",
        EventKind::Degraded => "d16558da3d6547728b0cdf4b0d483e7b",
        EventKind::EventsLost => "8011fe5860eb4c5c9ccd57a97c87172d",
        EventKind::TrafficLeft => "91c4e7a25b8d4f03a6e1d0f37c52b849",
        EventKind::SurgeEnded => "5e2a8c71d94b4f6ab07c3e19f8d6a254",
        EventKind::CloudNotice => "c37b19f5e8a04d62b4f1a6d02e97c853",
        EventKind::TrafficCut => "6d0f5b2c83a94e17b4c8a1f79e3d2b60",
        EventKind::TrafficRestored => "b39e7a4410c24d5f9a62c8e5d07f1b83",
        EventKind::Roll => "0c84d1e6f2b7493a85d3b9c6a47e20f5",
        EventKind::Armed => "c09f894caca64d72a9b0332404c8426e",
        EventKind::Released => "87e3f7ffcf764db08872d6a461094da7",
        EventKind::PreviousShutdown => "a41eef1160a84b2aa033ecf9f42706d9",
        EventKind::VolumeMounted => "5c376582e5b94c909f0fb6bdbd9773d1",
        EventKind::VolumeUnmounted => "73c9ba98d09447d892bf8d12efe0a737",
        EventKind::MappingsClosed => "3d6e0c51b8f24a7f9c1e52a7d94b60e8",
        EventKind::MappingsOpened => "a85f27c94e0d4b13b7a6c3e1f8025d79",
        EventKind::MappingsLeftClosed => "f04b9d6a17c84e52a3d8716e5cb2904f",
        EventKind::PathLost => "83cdb8a98f884798957e910ee6d8ede5",
        EventKind::PathRestored => "925c63661223495db9e9b513723d448e",
        EventKind::FreedWhileHeld => "e2b1c6f04a7d4f6c8b35d19a70c4e85f",
        EventKind::Uncordoned => "4f80a3d95c1e47b2a6d7083be59c21f4",
        EventKind::Signalled => "1ba92a87ca0f483fb015b233e59e6cc5",
        EventKind::Forced => "b7c1e94d0f3a4a58862d5e1c9fa07b36",
        EventKind::CopyUnmounted => "29e5d8a3c6174b0fa4d97b08e3f61c52",
        EventKind::DrainStarted => "edefe6f5383047c491a212743500b1fa",
        EventKind::GateWaiting => "393e89d7d24b498797591d75e02f8b46",
        EventKind::GatePassed => "9acf55611d594bd68947e4f5a458053b",
        EventKind::GateFailed => "9646f330439545a0afb553bdff84f5b5",
        EventKind::DrainFinished => "a11914ca47574891bea8094e5b18b0cb",
        EventKind::DrainUnfinished => "cabae4d4e5c2490b93c1f5b64535f351",
        EventKind::WouldDrain => "1edb9de7959f4ad88ae5d9492a5e9ad3",
        EventKind::Hurried => "2082071d352041fa9bbb2df43fd94c1d",
        EventKind::Bypassed => "a4edaeab546c4a26b1fb77fd7be15fd0",
        EventKind::ShutdownJob => "72097af7742b416799d59b5c554a362d",
        EventKind::ShutdownCancelled => "8d166c617c894e7783d537585dc85a93",
        EventKind::Resumed => "99d9db43ec294110b6ab623361cd47d5",
        EventKind::ResumeFailed => "95e40db5a2234da18609bee08eb8fc3b",
        EventKind::Fact => "aa4c56aadcc84400ac0f4bbe34443081",
        EventKind::FactLost => "37af61c633a94dcdab482631ef7e8a6c",
        EventKind::MountAdded | EventKind::MountRemoved => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_gives_each_event_its_own_message_id() {
        let manual = include_str!("../../docs/observability.md");
        let catalog = include_str!("../../systemd/node-watcher.catalog");
        for (kind, id) in EventKind::ALL.iter().filter_map(|kind| Some((kind, message_id(*kind)?)))
        {
            assert!(manual.contains(&format!("| `{kind}` | `{id}` |")), "{kind} is not documented");
            assert!(
                catalog.contains(&format!("-- {id}\nSubject: ")),
                "{kind} is not in the catalog"
            );
            assert_eq!(manual.matches(id).count(), 1, "{id} is used twice");
        }
    }
}
