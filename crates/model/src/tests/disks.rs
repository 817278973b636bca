//! Stacks that a drain closes, and authorising facts that have to stay true.

use facts::disk::Disk;

use super::*;
use crate::storage::inspection::Closing;
use crate::storage::stack::{AttachedDisk, Mapping, MappingKind, Stack};

const REMOVED: Verdict = Verdict::Gone { proof: Proof::DeviceRemoved };
/// The disk beneath the mappings /dev/d1 and /dev/d2.
const BASE: u32 = 7;

fn device(disk: u32) -> BlockDevice {
    let (path, number) =
        (Text::new(format!("/dev/d{disk}")), DeviceNumber { major: disk, minor: 0 });
    BlockDevice { path, number, ..BlockDevice::default() }
}

fn disk_at(path: u32) -> Disk {
    Disk { serial: Some("serial".into()), ..Disk::of(device(path)) }
}

fn stack(reopens: bool) -> Stack {
    let kind = MappingKind::Crypt { unit: None };
    Stack {
        disks: vec![disk_at(BASE)],
        members: [BASE, 1, 2].map(device).into(),
        mappings: vec![Mapping { device: device(1), beneath: vec![device(BASE)], kind, reopens }],
        has_swap: false,
    }
}

impl Node {
    fn lies_on(&mut self, disk: u32, path: u32) {
        let volume = self.model.world.volumes.get_mut(&id(disk)).unwrap();
        volume.storage.disks = vec![Disk { free: disk == path, ..disk_at(path) }];
    }

    /// A drain has freed /data, which lies on `stack`, and has had that read.
    fn above(stack: Stack, others: &[(&str, u32)], begin: impl Fn(&mut Self)) -> Self {
        let mut node = Self::with(&[&[("/data", 1)], others].concat(), Selection::default());
        node.lies_on(1, BASE);
        begin(&mut node);
        node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
        node.unmounted(1, others);
        node.judge(1, GONE);
        node.sync_facts();
        node.finish(&Key::Stack, Ok(Done::Stacks(vec![stack])));
        node
    }

    fn drain(&mut self) {
        self.model.command(Command::Drain(Request::default()), self.now).unwrap();
        self.wait(0);
    }

    fn is_closing(&self) -> bool {
        matches!(self.task(&Key::Mappings(id(BASE))), Some(Task::CloseMappings { .. }))
    }

    fn closed(&mut self) {
        self.finish(&Key::Mappings(id(BASE)), Ok(Done::Closed(Closing::default())));
        self.judge(BASE, GONE);
    }

    /// /dev/d1, a whole disk, has been judged with a fence, and the log says so.
    fn released(verdict: Verdict) -> Self {
        let mut node = Self::with(&[("/data", 1)], Selection::default());
        node.lies_on(1, 1);
        node.mount(&[]);
        node.model.world.prove(&id(1), verdict != REMOVED);
        node.wait(0);
        node.judge(1, verdict);
        node.sync_facts();
        node
    }

    fn attached(&mut self, disks: &[Disk]) {
        let attached = |disk: &Disk| AttachedDisk { disk: disk.clone(), uuids: Vec::new() };
        self.finish(&Key::Disks, Ok(Done::Disks(disks.iter().map(attached).collect())));
        self.sync_facts();
    }

    fn last_sentence(&self) -> String {
        self.facts.last().unwrap().sentence()
    }
}

fn ids(volumes: &[facts::volume::VolumeReport]) -> Vec<String> {
    volumes.iter().map(|it| it.id.to_string()).collect()
}

#[test]
fn a_shutdown_closes_the_stack_and_fences_the_disk_before_its_final_fact() {
    let mut node = Node::above(stack(false), &[], Node::power_off);
    node.closed();
    let last = node.final_fact();
    assert!(last.detach);
    assert_eq!(ids(&last.volumes), ["d1", "d7"]);
    assert!(last.volumes[1].fenced && last.volumes[1].closed == ["/dev/d1".into()]);
}

#[test]
fn a_commanded_drain_names_what_it_could_not_open_again_and_leaves_it_open() {
    let mut node = Node::above(stack(false), &[], Node::drain);
    assert!(!node.is_closing());
    let last = node.final_fact();
    assert_eq!(last.outcome, Outcome::Drained);
    assert!(ids(&last.exceptions).contains(&"d7".into()));
    let gates = node.model.drain.as_ref().unwrap().gates();
    assert!(gates.iter().any(|it| it.detail.contains("/dev/d1 stays open")), "{gates:?}");
}

#[test]
fn a_stack_that_carries_a_resident_volume_or_swap_is_not_touched() {
    let with_swap = Stack { has_swap: true, ..stack(true) };
    for (stack, others) in [(stack(true), &[("/var", 2)][..]), (with_swap, &[])] {
        let mut node = Node::above(stack, others, Node::power_off);
        assert!(!node.is_closing());
        assert_eq!(ids(&node.final_fact().volumes), ["d1"]);
    }
}

#[test]
fn resume_opens_the_stack_before_it_mounts_even_after_a_crash_in_closing() {
    let mut node = Node::above(stack(true), &[], Node::drain);
    assert!(node.is_closing());
    node.restart();
    node.model.command(Command::Resume, node.now).unwrap();
    node.mount(&[]);
    assert!(matches!(node.task(&Key::Mappings(id(BASE))), Some(Task::OpenMappings { .. })));
    assert!(node.task(&Key::Restore).is_none());
    node.finish(&Key::Mappings(id(BASE)), Ok(Done::Finished));
    assert!(node.task(&Key::Restore).is_some());
}

#[test]
fn a_disk_that_stays_held_costs_a_few_attempts_and_not_the_deadline() {
    let mut node = Node::above(Stack { mappings: Vec::new(), ..stack(true) }, &[], Node::drain);
    let holders = vec![Holder::new(HoldKind::RawDevice, "/dev/d7".into(), String::new())];
    for _ in 0..10 {
        if node.task(&Key::Stack).is_some() {
            let bare = Stack { mappings: Vec::new(), ..stack(true) };
            node.finish(&Key::Stack, Ok(Done::Stacks(vec![bare])));
        }
        for (disk, verdict) in [(BASE, Verdict::Held { holders: holders.clone() }), (1, GONE)] {
            if node.task(&Key::Prove(id(disk))).is_some() {
                node.judge(disk, verdict);
            }
        }
        node.wait(1);
    }
    let last = node.final_fact();
    assert_eq!((last.outcome, ids(&last.volumes)), (Outcome::Drained, vec!["d1".into()]));
}

#[test]
fn what_cannot_be_fenced_is_an_exception_in_a_fact_that_allows_a_detach() {
    let mut node = Node::proving();
    node.judge(1, Verdict::Gone { proof: Proof::SuperblockEnded });
    let last = node.final_fact();
    assert!(last.detach && last.volumes.is_empty());
    assert!(ids(&last.exceptions).contains(&"d1".into()));
}

#[test]
fn a_cancelled_shutdown_retracts_and_then_drops_its_fences_and_then_mounts() {
    let mut node = Node::proving();
    node.judge(1, GONE);
    assert!(node.final_fact().volumes[0].fenced);
    node.see(Observation::NoShutdown);
    assert!(node.task(&Key::Unfence(id(1))).is_none());
    node.sync_facts();
    assert!(node.task(&Key::Restore).is_none());
    node.finish(&Key::Unfence(id(1)), Ok(Done::Finished));
    assert!(node.task(&Key::Restore).is_some());
}

#[test]
fn a_removed_disk_that_comes_back_is_retracted() {
    let mut node = Node::released(REMOVED);
    node.attached(&[Disk { serial: Some("other".into()), ..disk_at(2) }]);
    assert_eq!(node.facts.len(), 1);
    node.see(Observation::DisksChanged);
    node.attached(&[disk_at(2)]);
    assert!(node.last_sentence().contains("attached again, as /dev/d2"), "{:?}", node.facts);
}

#[test]
fn a_new_path_around_a_fence_is_retracted() {
    let mut node = Node::released(GONE);
    node.attached(&[disk_at(1)]);
    assert_eq!(node.facts.len(), 1);
    node.see(Observation::DisksChanged);
    node.attached(&[Disk { paths: [1, 2].map(device).into(), ..disk_at(1) }]);
    assert!(node.last_sentence().contains("attached again, as /dev/d2"), "{:?}", node.facts);
}

#[test]
fn a_write_through_a_fence_is_retracted_before_the_disk_is_proven_again() {
    let mut node = Node::released(GONE);
    node.see(Observation::DeviceWritten(device(1)));
    assert!(node.task(&Key::Prove(id(1))).is_none());
    node.sync_facts();
    assert!(node.last_sentence().contains("in spite of its fence"), "{:?}", node.facts);
    node.judge(1, GONE);
    node.sync_facts();
    assert!(node.last_sentence().contains("fenced by"), "{:?}", node.facts);
}

#[test]
fn an_opener_that_no_event_tells_of_is_found_by_the_next_review() {
    let mut node = Node::released(GONE);
    node.now = node.model.next_wake().unwrap();
    node.wait(0);
    node.judge(1, Verdict::Held { holders: Vec::new() });
    node.sync_facts();
    assert!(node.last_sentence().contains("is held"), "{:?}", node.facts);
}

#[test]
fn a_write_that_only_the_disks_counter_shows_is_retracted() {
    let mut node = Node::released(GONE);
    for (sectors, facts) in [(8, 1), (8, 1), (16, 2)] {
        node.wait(10);
        let judgement = Judgement { fence: Some(FENCE), flushed: Some(sectors), ..GONE.into() };
        node.finish(&Key::Prove(id(1)), Ok(Done::Judged(Box::new(judgement))));
        node.sync_facts();
        assert_eq!(node.facts.len(), facts);
    }
    assert!(node.last_sentence().contains("in spite of its fence"), "{:?}", node.facts);
}

#[test]
fn without_diskseq_a_removed_disk_is_retracted_when_its_name_comes_back() {
    let mut node = Node::released(REMOVED);
    node.attached(&[disk_at(1)]);
    assert!(node.last_sentence().contains("attached again, as /dev/d1"), "{:?}", node.facts);
}

#[test]
fn acting_on_a_final_fact_is_followed_by_a_new_one() {
    let mut node = Node::proving();
    node.judge(1, GONE);
    assert!(node.final_fact().detach);
    node.model.world.processes.apply(FENCE, Change::Exited);
    node.wait(0);
    node.sync_facts();
    assert!(node.last_sentence().contains("retracted"), "{:?}", node.facts);
    node.judge(1, REMOVED);
    assert!(node.final_fact().detach && !node.model.wants_lock());
}

#[test]
fn a_final_fact_stays_retracted_while_its_disk_is_there_without_a_fence() {
    let mut node = Node::proving();
    node.judge(1, GONE);
    node.final_fact();
    node.model.world.processes.apply(FENCE, Change::Exited);
    node.wait(0);
    node.sync_facts();
    node.judge(1, GONE);
    node.sync_facts();
    assert_eq!(node.facts.iter().filter(|it| it.kind().word() == "final").count(), 1);
}

#[test]
fn a_tool_that_hangs_costs_only_its_own_disk() {
    let mut node = Node::above(stack(true), &[], Node::power_off);
    assert!(node.is_closing());
    node.wait(57);
    let last = node.final_fact();
    assert_eq!((last.outcome, ids(&last.volumes)), (Outcome::Drained, vec!["d1".into()]));
}

#[test]
fn only_a_shutdown_closes_a_mapping_whose_data_may_end_with_it() {
    let mut scratch = stack(false);
    scratch.mappings[0].device.wwid = Some("CRYPT-PLAIN-scratch".into());
    assert!(Node::above(scratch.clone(), &[], Node::power_off).is_closing());
    let mut node = Node::above(scratch, &[], |node| {
        let request = Request { drain_mode: Some(DrainMode::Terminating), ..Request::default() };
        node.model.command(Command::Drain(request), node.now).unwrap();
        node.wait(0);
    });
    assert!(!node.is_closing());
    assert!(node.model.world.close_for_release(&id(1)).unwrap_err().contains("may not outlast"));
}

#[test]
fn a_volume_is_not_authorised_while_its_claim_is_in_use_by_another_device() {
    let (held, unproven) = (Verdict::Held { holders: Vec::new() }, Verdict::unknown("why"));
    for (verdict, other) in [(REMOVED, held.clone()), (GONE, held), (GONE, unproven)] {
        let mut node = Node::with(&[("/old", 1), ("/new", 2)], Selection::default());
        node.mount(&[]);
        let claim = facts::claim::Claim { handle: Some("vol-1".into()), ..Default::default() };
        node.model.world.volumes.iter_mut().for_each(|it| it.claims = vec![claim.clone()]);
        for (disk, verdict) in [(2, other), (1, verdict)] {
            node.model.world.prove(&id(disk), true);
            node.wait(0);
            node.judge(disk, verdict);
        }
        node.sync_facts();
        let authorises = |fact: &Statement| matches!(fact, Statement::Volume { volume } if volume.fenced || volume.is_removed());
        assert!(!node.facts.iter().any(authorises), "{:?}", node.facts);
    }
}

#[test]
fn a_proof_that_finds_a_fence_being_dropped_does_not_call_its_volume_fenced() {
    let mut node = Node::with(&[("/a", 1), ("/b", 2)], Selection::default());
    node.mount(&[]);
    [1, 2].iter().for_each(|disk| node.model.world.prove(&id(*disk), true));
    node.wait(0);
    node.judge(1, GONE);
    node.sync_facts();
    node.model.world.unfence(&id(1));
    node.judge(2, GONE);
    node.sync_facts();
    assert_eq!(node.facts.iter().filter(|it| it.sentence().contains("fenced by")).count(), 1);
}

#[test]
fn a_fence_that_misses_a_new_path_is_dropped() {
    let mut node = Node::released(GONE);
    node.wait(10);
    let unknown = Verdict::unknown("its fence does not cover /dev/d2");
    let judgement = Judgement { fence: Some(FENCE), is_fence_partial: true, ..unknown.into() };
    node.finish(&Key::Prove(id(1)), Ok(Done::Judged(Box::new(judgement))));
    node.sync_facts();
    assert!(node.task(&Key::Unfence(id(1))).is_some());
}

#[test]
fn a_fence_over_two_volumes_falls_only_after_both_facts() {
    let mut node = Node::with(&[("/a", 1), ("/b", 2)], Selection::default());
    node.mount(&[]);
    [1, 2].iter().for_each(|disk| node.model.world.prove(&id(*disk), true));
    node.wait(0);
    node.raise_fences();
    node.model.world.unfence(&id(1));
    node.wait(0);
    node.finish(&Key::VolumeFact(id(1)), Ok(Done::Recorded(3)));
    assert!(node.task(&Key::Unfence(id(1))).is_none());
    node.sync_facts();
    assert!(node.task(&Key::Unfence(id(1))).is_some());
}

#[test]
fn a_short_deadline_still_leaves_time_to_close_a_stack() {
    let (kind, limit) = (ShutdownKind::Poweroff, Duration::from_secs(5));
    let begin = |node: &mut Node| node.see(Observation::ShutdownBegan { kind, held: true, limit });
    assert!(Node::above(stack(true), &[], begin).is_closing());
}

#[test]
fn a_termination_that_joins_a_drain_closes_what_that_left_open() {
    let mut node = Node::above(stack(false), &[("/slow", 3)], Node::drain);
    assert!(!node.is_closing());
    let request = Request { drain_mode: Some(DrainMode::Terminating), ..Request::default() };
    node.model.command(Command::Drain(request), node.now).unwrap();
    node.wait(0);
    assert!(node.is_closing());
}

#[test]
fn removed_volumes_are_forgotten_except_during_a_drain() {
    let mut node = Node::with(&[], Selection::default());
    let come_and_go = |node: &mut Node, disk: u32| {
        node.mount(&[("/data", disk)]);
        node.mount(&[]);
        node.sync_facts();
        let finds = |it: &&(Ticket, Task)| matches!(it.1, Task::FindRemoved(_));
        let Some((_, task @ Task::FindRemoved(all))) = node.tasks.iter().find(finds) else {
            return None;
        };
        let removed = all.iter().map(|(it, epoch)| (it.storage.id.clone(), *epoch));
        Some((task.key(), Done::Removed(removed.collect())))
    };
    for disk in 10..300 {
        if let Some((key, removed)) = come_and_go(&mut node, disk) {
            node.finish(&key, Ok(removed));
        }
        assert!(node.model.world.volumes.iter().count() <= 50);
    }

    let (key, removed) = (300..400).find_map(|disk| come_and_go(&mut node, disk)).unwrap();
    node.power_off();
    let known = node.model.world.volumes.iter().count();
    node.finish(&key, Ok(removed));
    assert!(node.model.world.forgetting.is_empty());
    assert_eq!(node.model.world.volumes.iter().count(), known);
}
