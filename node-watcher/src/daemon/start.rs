//! Start-up. Only a second daemon or an unusable socket stops it; whatever else is missing is
//! reported, and done without.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use facts::PreviousShutdown;
use facts::log::Recorder;
use facts::text::Text;
use host::ebpf::Probes;
use host::mounts::MountWatch;
use host::processes::ProcessFeed;
use host::worker::{Job, Workers};
use host::{clock, fdstore};
use model::event::{Event, EventKind};
use model::settings::{OrchestratorKind, Settings};
use model::storage::selection::Selection;
use model::traffic::TrafficSettings;
use model::{Command, Model, Observation, SavedState};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, broadcast, mpsc, watch};

use super::boot_starts::BootStarts;
use super::bus::Follower;
use super::handle::Handle;
use super::hold::{Hold, Inheritance};
use super::input::Topic;
use super::perform::Performer;
use super::runtime::RuntimeDir;
use super::sleep::Sleeper;
use super::state::Daemon;
use super::{control, http};
use crate::config::{Config, UnitName};
use crate::orchestrator::External;
use crate::outbox::Outbox;
use crate::report::journal;
use crate::timeline::TimelineWriter;
use crate::traffic::Balancers;
use crate::webhook::Webhook;

pub fn run(config: Config) -> Result<()> {
    let inherited = Inheritance::keep(fdstore::inherit())?;
    // After a reload it would show in `ps` as "exe".
    nix::sys::prctl::set_name(c"node-watcher")?;
    journal::init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(start(config, inherited));
    // Dropping it would wait for a webhook, and end a hook command that the next daemon can use.
    std::mem::forget(runtime);
    result
}

async fn start(mut config: Config, inherited: Inheritance) -> Result<()> {
    // First, because SIGHUP would otherwise end a daemon that is still starting.
    let hangup = signal(SignalKind::hangup())?;
    let loaded = config.clone();
    let runtime = RuntimeDir::open(config.runtime_dir())?;
    let node = Text::new(nix::unistd::gethostname()?.as_encoded_bytes());
    let recorder = Recorder::start(
        &config.daemon.state_dir,
        node.clone(),
        runtime.boot_id.clone(),
        config.facts.keep,
    )?;
    let socket = control::bind(&config.daemon.socket)?;
    config.daemon.state_dir =
        config.daemon.state_dir.canonicalize().unwrap_or(config.daemon.state_dir.clone());
    let runtime_dir = config.runtime_dir().canonicalize()?;
    let workers = Workers::sharing(&runtime_dir.join("node-watcher-index"));
    let own = [std::env::current_exe()?, config.daemon.state_dir.clone(), runtime_dir];
    // A working directory on a volume would make the daemon its holder.
    std::env::set_current_dir("/")?;

    let settings = settings(&config, own.map(Text::from).into(), &workers).await;
    let probes =
        if config.daemon.ebpf { Probes::attach() } else { Probes::none("daemon.ebpf is false") };
    let recalled = runtime.recall();
    let unrecalled = recalled.as_ref().err().map(facts::text::one_line);
    let (inputs, queue) = mpsc::channel(256);
    let handle = Handle {
        inputs: inputs.clone(),
        events: broadcast::Sender::new(1024),
        all_events: broadcast::Sender::new(4096),
        facts: recorder.cache.clone(),
    };
    let external = External {
        config: config.external.clone(),
        node: node.clone(),
        boot_id: runtime.boot_id.clone(),
    };
    let webhook = config.facts.webhook.clone().map(|url| Webhook {
        url: url.0,
        timeout: Duration::from_secs(10),
        ca_file: config.facts.ca_file.clone(),
    });
    let performer = Performer {
        inputs: inputs.clone(),
        workers,
        proofs: Default::default(),
        systemd: None,
        external: Arc::new(external),
        cluster: crate::orchestrator::cluster(&config, &runtime.boot_id),
        balancers: Arc::new(Balancers::new(config.traffic.clone(), &config.daemon.state_dir)),
        agent_stopped: false,
        stop_phase: false,
        configured_units: settings.units.clone().unwrap_or_default(),
        boot_starts: BootStarts::open(&config.daemon.state_dir, runtime.boot_id.clone()),
        hooks: config.hooks.clone(),
        outbox: Outbox::start(webhook, &config.daemon.state_dir, recorder.cache.clone()),
        recorder,
        reader: probes.openers.clone().ok(),
        running: Default::default(),
    };
    let timeline_writer =
        TimelineWriter::start(&config.daemon.state_dir, node.clone(), runtime.boot_id.clone());
    // After all that reads the state directory.
    let locks = inherited.take();
    let (hold, wants_lock) = Hold::new(locks.shutdown);
    let mut daemon = Daemon {
        model: Model::new(
            settings,
            recalled.unwrap_or_else(|_| SavedState::default()),
            clock::now(),
        ),
        mounts: MountWatch::new().context("watching the mount table")?,
        performer,
        processes: ProcessFeed::new(probes),
        prompt_bus: Arc::new(Notify::new()),
        watch_scope: Default::default(),
        node_conditions: Default::default(),
        withdrawn: Default::default(),
        surging: Default::default(),
        roll_objections: Default::default(),
        handle: handle.clone(),
        timeline_writer,
        config,
        loaded,
        is_reloading: false,
        notice: None,
        node,
        hold,
        sleep_lock: watch::Sender::new(locks.sleep),
        runtime,
        listen: None,
        problems: Default::default(),
        waiters: Vec::new(),
        exit_watches: Default::default(),
        writes: None,
        wall_notifier: Default::default(),
        event_counts: Default::default(),
        previous_shutdown: None,
        ready: false,
    };
    if daemon.processes.probes.superblocks.is_ok() {
        daemon.observe(Observation::SuperblocksWatched);
    }
    daemon.introduce();
    daemon
        .note(Topic::Recall, unrecalled.map(|it| format!("the last daemon's state is lost: {it}")));
    daemon.listen().await;
    daemon.take_over();
    daemon.join_cluster();
    daemon.await_notice();
    daemon.await_cloud_notices();
    daemon.restore_traffic();
    daemon.end_surges();
    daemon.obey_rolls();
    daemon.answer_fence_requests();
    let outbox = daemon.performer.outbox.clone();
    tokio::spawn(
        Sleeper {
            daemon: handle.clone(),
            outbox,
            wants_lock: wants_lock.clone(),
            lock: daemon.sleep_lock.clone(),
        }
        .run(),
    );
    tokio::spawn(control::serve(socket, handle));
    tokio::spawn(Follower { inputs, wants_lock, prompt: daemon.prompt_bus.clone() }.run());
    daemon.run(queue, hangup).await
}

async fn settings(config: &Config, own: Vec<Text>, workers: &Workers) -> Settings {
    // The mount table has paths with their links resolved. One that does not exist yet stays.
    let resolve = async |paths: &[PathBuf]| {
        let resolved = paths.iter().map(async |path| {
            let path = Text::from(path.as_path());
            workers.run(Job::Resolve(path.clone())).await.unwrap_or(path)
        });
        futures_util::future::join_all(resolved).await
    };
    let (include, exclude) =
        tokio::join!(resolve(&config.volumes.include), resolve(&config.volumes.exclude));
    Settings {
        mode: config.shutdown.mode,
        orchestrator: config.orchestrator.kind.unwrap_or(OrchestratorKind::Standalone),
        deadline: config.shutdown.deadline,
        selection: Selection { include, exclude, own, root: None },
        units: Some(config.standalone.units.iter().map(UnitName::text).collect())
            .filter(|units: &Vec<Text>| !units.is_empty()),
        leftovers: config.shutdown.leftovers,
        leftover_grace: config.shutdown.leftover_grace,
        protect: config.shutdown.protect.iter().map(Text::new).collect(),
        reserve: config.shutdown.reserve,
        placement_timeout: config.orchestrator.placement_timeout,
        agent_unit: config.orchestrator.unit.as_ref().map(UnitName::text),
        on_reboot: config.shutdown.on_reboot,
        leave_on_poweroff: config.shutdown.leave_on_poweroff,
        has_on_drained: !config.hooks.on_drained.is_empty(),
        traffic: TrafficSettings {
            has_balancers: !config.traffic.haproxy.is_empty() || !config.traffic.command.is_empty(),
            excludes_node: config.orchestrator.kind == Some(OrchestratorKind::Kubernetes)
                && config.kubernetes.exclude_from_load_balancers,
            timeout: config.traffic.timeout,
            quiet: config.traffic.quiet,
            units: config.traffic.units.clone(),
        },
    }
}

impl Daemon {
    fn introduce(&mut self) {
        let Settings { mode, orchestrator, .. } = *self.model.settings();
        let version = env!("CARGO_PKG_VERSION");
        let message =
            format!("node-watcher {version} started: {orchestrator} orchestrator, {mode} mode");
        self.report(Event::new(EventKind::Started, message));

        let probes = &self.processes.probes;
        let missing = [
            (
                Topic::ProcessProbes,
                "no process probes, so /proc is read on demand",
                probes.processes.clone(),
            ),
            (
                Topic::SuperblockProbe,
                "no superblock probe, so sysfs is read instead",
                probes.superblocks.clone(),
            ),
            (
                Topic::MountProbe,
                "no mount probes, so who mounted a volume is not known",
                probes.mounts.clone(),
            ),
            (
                Topic::OpenerProbe,
                "no opener probe, so no block volume can be proven free",
                probes.openers.clone().map(drop),
            ),
        ];
        for (topic, what, result) in missing {
            self.note_failure(topic, what, result);
        }
        let namespace =
            |pid: &str| std::fs::metadata(format!("/proc/{pid}/ns/mnt")).map(|it| it.ino()).ok();
        if namespace("1").is_some_and(|host| Some(host) != namespace("self")) {
            let problem =
                "the daemon has a mount namespace of its own, and sees only that one's mounts";
            self.note(Topic::Namespace, Some(problem.to_owned()));
        }
    }

    async fn listen(&mut self) {
        let Some(address) = self.config.daemon.listen.0 else { return };
        let bound = TcpListener::bind(address).await;
        if let Some(listener) =
            self.note_failure(Topic::Http, &format!("no HTTP on {address}"), bound)
        {
            self.listen = listener.local_addr().ok();
            tokio::spawn(http::serve(listener, http::Site::Daemon(self.handle.clone())));
        }
    }

    /// Picks up from the previous boot, or from the previous daemon of this one.
    fn take_over(&mut self) {
        let previous =
            PreviousShutdown::find(&self.handle.facts.borrow().facts, &self.runtime.boot_id);
        if let Some(previous) = &previous {
            self.report(Event::new(
                EventKind::PreviousShutdown,
                format!("The previous boot's end: {previous}"),
            ));
        }
        self.previous_shutdown = previous;
        // A mark that cannot be read still means that an operator wants out.
        let bypass =
            self.runtime.bypass().unwrap_or_else(|error| Some(facts::text::one_line(error)));
        if let Some(reason) = bypass {
            let _ = self.model.command(Command::Bypass { reason }, clock::now());
        }
    }
}
