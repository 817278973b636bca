//! Fences, and holders that are left over.

use super::*;

/// The volume is gone and fenced.
fn fenced() -> Node {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.mount(&[]);
    node.model.world.prove(&id(1), true);
    node.wait(0);
    node.judge(1, GONE);
    node.sync_facts();
    assert!(node.facts[0].sentence().contains("fenced by"));
    node
}

#[test]
fn a_fence_falls_only_after_the_fact_that_says_so() {
    let mut node = fenced();
    node.model.world.unfence(&id(1));
    node.wait(0);
    node.finish(&Key::VolumeFact(id(1)), Err("disk full".into()));
    node.wait(5);
    assert!(node.task(&Key::Unfence(id(1))).is_none());
    node.sync_facts();
    assert!(node.facts[1].sentence().contains("fence is dropped"));
    assert!(node.task(&Key::Unfence(id(1))).is_some());
}

#[test]
fn a_fence_that_dies_is_taken_back() {
    let mut node = fenced();
    node.model.world.processes.apply(FENCE, Change::Exited);
    node.wait(0);
    node.sync_facts();
    assert_eq!((node.facts.len(), node.verdict(1)), (2, "unknown"));
}

/// Whether `APP`, in no unit, gets SIGTERM and then SIGKILL for holding an unmounted volume.
fn signals(prepare: impl Fn(&mut Node)) -> [bool; 2] {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.mount(&[]);
    node.model.world.processes = Default::default();
    let loose = ProcessInfo { id: APP, parent: Pid(0), name: "app".into(), workload: None };
    node.model.world.processes.seed(vec![loose]);
    prepare(&mut node);
    node.wait(0);
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    let holder = Holder::new(HoldKind::OpenFile, "f".into(), String::new());
    let holder = Holder { pid: Some(APP.pid), started: Some(APP.started), ..holder };
    node.judge(1, Verdict::Held { holders: vec![holder] });
    node.wait(4);
    assert!(node.task(&Key::Process(APP.pid, true)).is_none(), "killed within its grace");
    node.wait(1);
    [false, true].map(|kill| node.task(&Key::Process(APP.pid, kill)).is_some())
}

#[test]
fn leftover_holders_are_signalled_only_in_a_shutdown_or_on_request() {
    let drain = |kill_holders: bool| {
        move |node: &mut Node| {
            let command = Command::Drain(Request { kill_holders, ..Request::default() });
            node.model.command(command, node.now).unwrap();
        }
    };
    let shutdown = |leftovers: Leftovers, protect: &'static str| {
        move |node: &mut Node| {
            node.model.world.settings.leftovers = leftovers;
            node.model.world.settings.protect = vec![protect.into()];
            node.power_off();
        }
    };
    assert_eq!(signals(drain(false)), [false, false]);
    assert_eq!(signals(drain(true)), [true, true]);
    assert_eq!(signals(shutdown(Leftovers::Kill, "other")), [true, true]);
    assert_eq!(signals(shutdown(Leftovers::Terminate, "other")), [true, false]);
    assert_eq!(signals(shutdown(Leftovers::Wait, "other")), [false, false]);
    assert_eq!(signals(shutdown(Leftovers::Kill, "app")), [false, false]);
}

#[test]
fn init_agents_and_storage_plugins_are_protected() {
    let protects = |pid: u32, name: &str| settings::protects(&[], Pid(pid), &name.into(), None);
    assert!(protects(1, "init") && protects(7, "kubelet") && protects(7, "aws-ebs-csi-dri"));
    assert!(!protects(7, "postgres"));
}

#[test]
fn write_back_is_unknown_once_a_holder_has_kept_the_filesystem_alive() {
    use facts::verdict::Writeback;
    let mut node = Node::shutting_down(&[("/data", 1)]);
    node.mount(&[]);
    let synced = Unmounted { writeback: Writeback::Succeeded, error: None };
    node.finish(&Key::Unmount(id(1)), Ok(Done::Unmounted(synced)));
    let judgement = Judgement { lives: true, ..Verdict::Held { holders: vec![] }.into() };
    node.finish(&Key::Prove(id(1)), Ok(Done::Judged(Box::new(judgement))));
    node.wait(1);
    node.judge(1, GONE);
    assert_eq!(node.final_fact().volumes[0].writeback, Writeback::Unknown);
}

#[test]
fn mounting_a_partition_supersedes_its_disks_gone() {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.mount(&[]);
    node.model.world.prove(&id(1), false);
    node.wait(0);
    node.judge(1, GONE);
    node.sync_facts();
    node.mount(&[("/other", 12)]);
    node.sync_facts();
    assert_eq!(node.facts.len(), 1);
    let mut table = table(&[("/part", 2)], node.now);
    table.storage[1].devices[0].path = "/dev/d1p2".into();
    node.see(Observation::Mounts(table));
    node.sync_facts();
    assert!(node.facts[1].sentence().contains("(/dev/d1) is held"), "{:?}", node.facts);
}
