//! Each scenario gets a fresh guest in which the daemon runs with no configuration, and tells
//! what an operator did there and what they saw.

mod arm64;
mod cancelled;
mod cloud;
mod command;
mod compatibility;
mod crashes;
mod disks;
mod exits;
mod external;
mod facts;
mod guides;
mod hold;
mod holders;
mod kubernetes;
mod monitoring;
mod network;
mod nomad;
mod operating;
mod package;
mod processes;
mod reload;
mod restart;
mod routes;
mod traffic;
mod volumes;
mod workloads;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::guest::Guest;
use crate::image::Debian;
use crate::site::Site;
use crate::tools::Tool;
use crate::{Artifact, Scenario, Story};

const fn core_scenario(name: &'static str, story: Story, shows: &'static str) -> Scenario {
    Scenario { name, shows, core: true, shares_machine: true, artifact: None, story }
}

const fn scenario(
    name: &'static str,
    story: fn(&mut Guest) -> Result<()>,
    shows: &'static str,
) -> Scenario {
    core_scenario(name, Story::Alone(Debian::Twelve, story), shows)
}

const fn on_debian_13(
    name: &'static str,
    story: fn(&mut Guest) -> Result<()>,
    shows: &'static str,
) -> Scenario {
    core_scenario(name, Story::Alone(Debian::Thirteen, story), shows)
}

/// Its image takes minutes to build, so it is never a core scenario.
const fn with_workloads(
    name: &'static str,
    story: fn(&mut Guest) -> Result<()>,
    shows: &'static str,
) -> Scenario {
    longer(Scenario {
        story: Story::Alone(Debian::ThirteenWithWorkloads, story),
        ..on_debian_13(name, story, shows)
    })
}

const fn cluster(
    tools: &'static [Tool],
    name: &'static str,
    story: fn(&Site) -> Result<()>,
    shows: &'static str,
) -> Scenario {
    core_scenario(name, Story::Cluster(tools, story), shows)
}

const NOMAD: &[Tool] = &[crate::nomad::TOOL];
const KUBERNETES: &[Tool] = &crate::kubernetes::TOOLS;
const HELM: &[Tool] = &crate::kubernetes::TOOLS_WITH_HELM;

/// Left to `cargo xtask lab`, to keep `cargo xtask test` short.
const fn longer(scenario: Scenario) -> Scenario {
    Scenario { core: false, ..exclusive(scenario) }
}

const fn needing(artifact: Artifact, scenario: Scenario) -> Scenario {
    Scenario { artifact: Some(artifact), ..longer(scenario) }
}

const fn exclusive(scenario: Scenario) -> Scenario {
    Scenario { shares_machine: false, ..scenario }
}

#[rustfmt::skip]
pub const SCENARIOS: &[Scenario] = &[
    scenario("slow-writer", hold::slow_writer, "a power-off waits for the writer, and the fact comes first"),
    scenario("without-daemon", hold::without_daemon, "the same story fails when no daemon runs"),
    scenario("never-stops", hold::never_stops, "the deadline ends the hold; the next boot reports it"),
    scenario("restart", restart::idle, "restart, stop and kill -9 drain nothing and keep the lock"),
    scenario("external", external::command, "no power-off before confirm, nor while mounted"),
    scenario("process-storm", processes::storm, "after a storm and an overflow, ps equals /proc"),
    longer(scenario("observe", exits::observe, "observe mode delays and changes nothing")),
    scenario("hurry", exits::hurry, "hurry kills the straggler and still frees the volume"),
    longer(scenario("bypass", exits::bypass, "bypass ends a hold, and works on a frozen daemon")),
    scenario("drain-resume", command::drain_and_resume, "a commanded drain, nested mounts, its undoing, and metrics"),
    longer(scenario("cancelled", cancelled::resumes, "a cancelled shutdown is undone, and the hold is armed again")),
    longer(scenario("restart-mid-drain", restart::mid_drain, "kill -9 during a hold neither drops nor lengthens it")),
    longer(scenario("short-limit", hold::short_limit, "without the stop unit, the deadline is fitted inside logind's limit")),
    scenario("stop-unit", routes::stop_unit, "a shutdown that skips logind is held, called off, and held through the death of the daemon"),
    longer(scenario("stop-unit-cancelled", routes::called_off_after_a_crash, "called off after the death of the daemon, it is still undone")),
    longer(scenario("shutdown-routes", routes::all, "every orderly route is held; a forced one publishes no gone")),
    longer(scenario("stop-unit-container", routes::container, "a container outlasts the drain, thanks to its scope's drop-in")),
    longer(scenario("crash-resume", crashes::story, "kills, an upgrade, restarts of the bus, a bad disk, a clock jump, a crash loop")),
    longer(scenario("storage-hang", network::hang, "servers that vanish or freeze cost only their own volumes")),
    longer(scenario("unprivileged", crashes::unprivileged, "another user forges logind's signal, and gets nowhere")),
    longer(scenario("unheld", hold::unheld, "without the stop unit, a shutdown that skips logind is recorded as unheld")),
    longer(scenario("hidden-holders", volumes::hidden, "volumes outside the host's mount table are found and freed")),
    longer(scenario("other-storage", volumes::other_storage, "NFS, xfs, btrfs and a partition are proven gone")),
    longer(scenario("holders", holders::ext4, "every kind of holder is named, and its remedy frees the volume")),
    longer(scenario("leftovers", holders::leftovers, "leftover holders are signalled in a shutdown, or on request only")),
    scenario("fence", facts::fence, "release fences a volume; a power cut ends the boot uncleanly"),
    longer(scenario("holders-xfs", holders::xfs, "the same on xfs")),
    longer(scenario("holders-btrfs", holders::btrfs, "the same on btrfs")),
    longer(scenario("linked-subjects", holders::linked, "logical volumes, multipath, clones, and a disk that vanishes")),
    longer(scenario("detach-on-fact", facts::detach_on_fact, "50 disks pulled the instant the fact arrives are all whole")),
    longer(scenario("nfs-and-fuse", network::nfs_and_fuse, "network and FUSE verdicts, with and without the probe")),
    longer(scenario("path-lost", network::path_lost, "NFS, iSCSI and nbd volumes report the loss of their route")),
    on_debian_13("random-stacks", disks::random::stacks, "a random stack's disk is authorised when it is free, and only then"),
    on_debian_13("generic-nodes", disks::ways::generic_nodes, "a disk is not free while its sg, bsg or ng node is open"),
    on_debian_13("nvme-tcp-multipath", disks::ways::nvme_over_tcp, "nor while a service writes through the generic node of a namespace with two paths"),
    on_debian_13("forking-holder", disks::ways::unseen_holders, "holders that a scan of /proc misses never make a partition gone"),
    on_debian_13("no-probes", disks::ways::no_probes, "without the kernel's count of openers, a block volume is unknown"),
    on_debian_13("sibling-partition", disks::ways::sibling_partition, "a partition's fact does not authorise the detach of its disk"),
    on_debian_13("lower-layer", disks::ways::lower_layer, "an opener of any layer of a stack keeps its disk"),
    on_debian_13("twin-paths", disks::identity::twin_paths, "two paths with one WWID are proven and fenced together"),
    on_debian_13("shared-serial", disks::identity::shared_serial, "one NVMe namespace does not answer for another with its serial"),
    on_debian_13("cloned-uuid", disks::identity::cloned_uuid, "nor a disk for its clone"),
    on_debian_13("no-identity", disks::identity::none, "nor a disk with no serial for another"),
    on_debian_13("reattached-disk", disks::identity::reattached, "the removal of an old instance does not authorise the detach of the new one"),
    on_debian_13("disk-returns", disks::lasting::disk_returns, "a disk that comes back, or gains a path, is no longer authorised"),
    on_debian_13("dirty-under-fence", disks::lasting::dirty_under_fence, "a write through a fence retracts, and is flushed before the next gone"),
    on_debian_13("write-after-detach", disks::lasting::write_after_detach, "a shutdown's fences outlive the daemon, and do not delay the power-off"),
    on_debian_13("detach-in-turn", disks::lasting::detach_in_turn, "the detach of one disk after the final fact leaves the others authorised"),
    on_debian_13("unfenced-remotes", disks::lasting::unfenced_remotes, "NFS and FUSE are exceptions in a final fact that allows a detach"),
    on_debian_13("thin-writeback", disks::lasting::thin_writeback, "a write error that another program has collected is not a success"),
    on_debian_13("stacked-disk", disks::closing::stacked_disk, "LVM on LUKS is closed, its disk proven, and all put back, by a drain and by release"),
    on_debian_13("every-mapping", disks::closing::every_mapping, "a drain closes LVM, thin, md, multipath, bcache and loop, and resume opens them"),
    on_debian_13("typed-passphrase", disks::closing::typed_passphrase, "a plain drain leaves open, and names, what it could not open again"),
    on_debian_13("resident-stack", disks::closing::resident_stack, "a stack that also carries something resident is not touched"),
    on_debian_13("random-key", disks::closing::random_key, "release does not close a mapping whose data would end with it"),
    on_debian_13("two-loops", disks::closing::two_loops, "loop devices on different parts of a disk do not hold each other"),
    on_debian_13("multipath-raw", disks::closing::multipath_raw, "a map that a service has open raw is freed, under multipathd"),
    on_debian_13("offline-disk", disks::closing::offline_disk, "a disk that has gone offline does not use up the deadline"),
    on_debian_13("unit-order", workloads::units::order_and_triggers, "clients stop first and triggers are disarmed; resume arms them after a crash"),
    longer(on_debian_13("user-units", workloads::units::user_units, "a user's units stop through that user's systemd, and no others do")),
    longer(on_debian_13("automounts", workloads::units::automounts, "neither systemd nor autofs mounts a drained volume again")),
    longer(on_debian_13("namespace-copies", workloads::units::namespace_copies, "nobody is stopped for a copy of the mount table")),
    on_debian_13("fuse-providers", workloads::providers::fuse, "disks are unmounted only after the FUSE servers have exited"),
    longer(on_debian_13("short-lived-fuse", workloads::providers::short_lived_fuse, "FUSE filesystems that came and went spoil no later drain")),
    longer(on_debian_13("nbd-providers", workloads::providers::nbd, "an nbd volume goes before its client, its server and the server's disk")),
    longer(on_debian_13("nfs-providers", workloads::providers::nfs, "a loopback mount goes before the NFS server, whose exports come back")),
    with_workloads("files-and-shares", workloads::providers::files_and_shares, "an image, a swap file and an SMB share on a volume are drained and resumed"),
    longer(on_debian_13("frozen", workloads::reasons::frozen, "a frozen filesystem is named, and stays mounted until it is thawed")),
    longer(on_debian_13("dead-server", workloads::reasons::dead_server, "an NFS server that does not answer is named")),
    longer(on_debian_13("forced-and-lost", workloads::reasons::forced_and_lost, "a kill is reported, and so is what resume cannot bring back")),
    on_debian_13("one-volume", workloads::one_volume::story, "single disks are taken out of a running host, and put back"),
    with_workloads("docker", workloads::containers::docker, "Docker's and containerd's containers get their own signals; a monitor is spared"),
    with_workloads("podman", workloads::containers::podman, "the same for Podman, as root and as a user"),
    with_workloads("no-worse", workloads::no_worse::story, "a busy host loses nothing that a plain shutdown keeps, and resume restores it"),
    cluster(NOMAD, "nomad-poweroff", nomad::poweroff::held, "sticky data arrives whole, the system job stops last, eligibility returns"),
    cluster(NOMAD, "nomad-moves", nomad::moves::current, "a replacement that dies, batch work at the deadline, and a sticky disk that arrives empty"),
    cluster(&[crate::nomad::OLDEST], "nomad-oldest", nomad::moves::oldest, "the same, with the shipped policies, on the oldest Nomad that is supported"),
    longer(cluster(NOMAD, "nomad-much-data", nomad::poweroff::held_with_much_data, "the same with 200 MB")),
    longer(cluster(NOMAD, "nomad-stop-unit", nomad::poweroff::by_stop_unit, "the same when the shutdown skips logind")),
    longer(cluster(NOMAD, "nomad-own-drain", nomad::poweroff::drain_on_shutdown, "the same work under Nomad's drain_on_shutdown")),
    longer(cluster(NOMAD, "nomad-csi", nomad::csi::moves, "a CSI volume moves by itself; a leaked mount withholds gone")),
    longer(cluster(NOMAD, "nomad-restart", nomad::restart::story, "restarts, a weak token, no servers, mTLS, a termination, a cold start, leave")),
    longer(cluster(NOMAD, "nomad-command", nomad::command::story, "dry run, refusal, abort, a rescheduled replacement, the deadline, a joined drain")),
    longer(cluster(NOMAD, "nomad-in-place", nomad::in_place::story, "a Docker task stopped in place and resumed; a notice and its hook")),
    longer(cluster(NOMAD, "nomad-dead-node", nomad::dead_node::story, "the controller detaches a disconnected node's volume once it is off")),
    exclusive(cluster(KUBERNETES, "kubernetes-poweroff", kubernetes::poweroff::held, "a StatefulSet's volume moves in seconds, and a budget is honoured")),
    longer(cluster(KUBERNETES, "kubernetes-own-shutdown", kubernetes::poweroff::by_kubelet, "the same work under kubelet's graceful shutdown")),
    longer(cluster(KUBERNETES, "kubernetes-alongside", kubernetes::poweroff::alongside, "the same with both, and a plugin that kubelet stops early")),
    longer(cluster(KUBERNETES, "kubernetes-leak", kubernetes::leak::story, "a pod that mounts the host's root withholds gone, and is named")),
    longer(cluster(KUBERNETES, "kubernetes-command", kubernetes::command::story, "refusal, abort, replacements, raw and subpath volumes, a new certificate")),
    longer(cluster(KUBERNETES, "kubernetes-obstacles", kubernetes::obstacles::story, "the dry run, a pinned pod, a silent webhook, a finalizer, a missing image, priorities, a stuck detach")),
    longer(cluster(KUBERNETES, "kubernetes-layouts", kubernetes::layouts::story, "kubelet is found as OpenShift, EKS, k0s, RKE2 and k3s arrange it")),
    longer(cluster(KUBERNETES, "patch-cycle", kubernetes::patch_cycle::story, "the controller reboots both nodes of a kubeadm cluster, and stops at a broken replacement")),
    longer(cluster(KUBERNETES, "kubernetes-dead-node", kubernetes::dead_node::story, "only a guest that is off is put out of service")),
    needing(Artifact::FenceAgents, cluster(KUBERNETES, "failover", kubernetes::failover::story, "a hang, a partition, a pause and a dead kubelet each move the volume, with one writer at a time")),
    needing(Artifact::FenceAgents, cluster(KUBERNETES, "failover-refused", kubernetes::failover_refused::story, "a bad BMC, an API outage and a storm free nothing and switch nothing off")),
    needing(Artifact::FenceAgents, cluster(NOMAD, "failover-nomad", nomad::failover::story, "a partition and a dead agent each move the volume, with one writer at a time")),
    longer(cluster(KUBERNETES, "kubernetes-controller", kubernetes::controller::story, "a new leader, a reboot that never ends, and a deleted Node")),
    longer(cluster(&[], "traffic", traffic::story, "no request fails in a power-off behind HAProxy; the last healthy server stays")),
    longer(cluster(NOMAD, "traffic-nomad", nomad::traffic::story, "the same for a job, whose shutdown_delay is cut short")),
    longer(cluster(KUBERNETES, "traffic-kubernetes", kubernetes::traffic::story, "the same with the readiness gate, and two of three replicas here")),
    longer(cluster(KUBERNETES, "traffic-any-stop", kubernetes::any_stop::story, "no request fails in rollouts, kubectl drain or delete; it fails open")),
    longer(cluster(KUBERNETES, "traffic-holds", kubernetes::holds::story, "two drains under one budget, a caller that gives up, and a pod's own terms and preStop")),
    longer(cluster(NOMAD, "traffic-any-stop-nomad", nomad::any_stop::story, "nor in a Nomad deployment, or in nomad node drain")),
    longer(cluster(KUBERNETES, "surge-kubernetes", kubernetes::surge::story, "one replica moves with no failed request; no room, two nodes, a crash, a power cut")),
    longer(cluster(NOMAD, "surge-nomad", nomad::surge::story, "the same for a group of one")),
    longer(cluster(NOMAD, "surge-counts", nomad::surge_counts::current, "the count goes back after a failure, a crash and a resume, and someone else's stays")),
    longer(cluster(&[crate::nomad::OLDEST], "surge-oldest", nomad::surge_counts::oldest, "the same on the oldest Nomad that is supported")),
    longer(cluster(NOMAD, "roll", nomad::roll::reboot, "guests reboot in turn, through a pause and the loss of the driver")),
    longer(cluster(NOMAD, "roll-abort", nomad::roll::abort, "a replacement that never gets healthy stops the roll")),
    longer(cluster(NOMAD, "roll-asked", nomad::roll::asked_and_retired, "a node asks for a reboot in its window; another is retired")),
    longer(cluster(KUBERNETES, "roll-kubernetes", kubernetes::roll::story, "reboots, one failure domain at a time, and a retirement")),
    longer(cluster(&[], "package", package::story, "install, a protected power-off, upgrade and removal, by the .deb and by `install`")),
    needing(Artifact::Image, cluster(HELM, "helm", kubernetes::helm::story, "one command protects a cluster; the plugin, upgrades, the controller in its pod, and uninstalling")),
    longer(cluster(&[], "guides", guides::host::story, "the guides for a plain host work as written, and print what they show")),
    longer(cluster(NOMAD, "guides-nomad", guides::nomad::story, "the same for the guides on Nomad and on patching a fleet")),
    needing(Artifact::Image, cluster(HELM, "guides-kubernetes", guides::kubernetes::story, "the same for the guide on Kubernetes")),
    needing(Artifact::Arm64Packages, cluster(&[], "arm64", arm64::story, "the tarball and the .rpm protect an arm64 guest, with every probe")),
    longer(scenario("cloud-notices", cloud::story, "AWS's, GCE's and Azure's notices end in a final fact in time; withdrawal and acknowledgement")),
    cluster(&[], "upgrade", compatibility::upgrade::story, "the release's package is upgraded during a held power-off, with a fence standing"),
    cluster(&[], "pinned-offline", compatibility::offline::story, "the release's verbs, flags, config keys and events remain, and its log and timelines are read"),
    longer(cluster(&[], "pinned-node", compatibility::node::story, "a node's JSON, exit codes, routes, metrics, journal and hooks keep all that the release's had")),
    cluster(&[], "pinned-files", compatibility::stored::story, "the daemon carries on from the files that the release stored"),
    cluster(NOMAD, "pinned-records", compatibility::records::story, "a roll and the controller carry on from the release's records"),
    longer(cluster(NOMAD, "pinned-fleet", compatibility::fleet::story, "the same for a roll, the controller, and a node under Nomad")),
    longer(cluster(KUBERNETES, "old-nodes-controller", compatibility::mixed::old_nodes_controller, "the current controller frees a node of the release on its final fact")),
    longer(cluster(KUBERNETES, "new-nodes-controller", compatibility::mixed::new_nodes_controller, "the release's controller frees a current node on its final fact")),
    longer(cluster(NOMAD, "old-nodes-roll", compatibility::mixed::old_nodes_roll, "the current roll reboots nodes of the release")),
    longer(cluster(NOMAD, "new-nodes-roll", compatibility::mixed::new_nodes_roll, "the release's roll reboots current nodes")),
    longer(cluster(KUBERNETES, "old-nodes-kube-roll", compatibility::mixed::old_nodes_kube_roll, "the current roll reboots and retires Kubernetes nodes of the release")),
    longer(cluster(KUBERNETES, "new-nodes-kube-roll", compatibility::mixed::new_nodes_kube_roll, "the release's roll reboots and retires current Kubernetes nodes")),
    longer(cluster(&[], "new-nodes-facts", compatibility::mixed::new_nodes_facts, "the release parses a current node's facts about stacks, FUSE, holders and a disk that returns")),
    longer(scenario("reload-and-report", operating::reload_and_report, "a good and a bad reload keep the lock; the next boot draws the shutdown")),
    scenario("reload-locks", reload::keeps_its_locks, "logind never sees a lock absent during a reload"),
    longer(scenario("reload-watchdog", reload::outlasts_the_watchdog, "a reload that starts slowly is not killed by the watchdog")),
    longer(on_debian_13("shutdown-c", cancelled::by_shutdown_c, "on systemd 257, `shutdown -c` cancels a held shutdown, which is undone")),
    longer(on_debian_13("soft-reboot", cancelled::not_by_a_soft_reboot, "a soft-reboot is drained, and not taken for a cancelled shutdown")),
    longer(scenario("doctor", operating::doctor, "each way to spoil the hold is found, and its fix mends it")),
    longer(cluster(&[monitoring::TOOL], "monitoring", monitoring::story, "the alerts pass promtool, and Prometheus answers every query of the dashboard")),
    longer(scenario("suspend", facts::suspend, "a suspend says that the mounts remain, and drains nothing")),
];

fn says(text: &str, expected: &str) -> Result<()> {
    ensure!(text.contains(expected), "expected {expected:?} in:\n{text}");
    Ok(())
}

/// Plays each step, and `clean` after it. Setting a cluster up takes long, so a failure ends no other step.
fn steps(steps: &[&dyn Fn() -> Result<()>], clean: impl Fn() -> Result<()>) -> Result<()> {
    let mut failures = Vec::new();
    for (number, step) in steps.iter().enumerate() {
        let results = [step(), clean()];
        failures.extend(
            results
                .into_iter()
                .filter_map(|it| Some(format!("step {}: {:#}", number + 1, it.err()?))),
        );
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Whether a status has a gate whose name starts with `name` and whose detail contains `detail`.
fn gate_says(status: &Value, name: &str, detail: &str) -> bool {
    items(&status["drain"]["gates"]).iter().any(|gate| {
        gate["name"].as_str().is_some_and(|it| it.starts_with(name))
            && gate["detail"].as_str().is_some_and(|it| it.contains(detail))
    })
}

/// Whether logind itself lists our lock.
fn is_locked(guest: &mut Guest) -> Result<bool> {
    let locks = guest.sh("systemd-inhibit --list --no-legend --mode=delay")?;
    Ok(locks.lines().any(|lock| lock.contains("node-watcher") && lock.contains(" shutdown ")))
}

/// Powers off, and waits until the daemon is waiting for the writer.
fn start_hold(guest: &mut Guest) -> Result<Value> {
    guest.sh("systemctl poweroff")?;
    guest
        .until_status("the hold", |status| gate_says(status, "stop:writer", "stopping slow-writer"))
}

fn has_last_write(disk: &crate::disk::Disk) -> Result<()> {
    ensure!(disk.is_clean()?, "the disk was not cleanly unmounted");
    ensure!(disk.read("/log")?.ends_with("last write"), "the last write is not on the disk");
    Ok(())
}
