use std::cell::Cell;

use super::*;

fn device(minor: u32) -> DeviceNumber {
    DeviceNumber { major: 8, minor }
}

/// A root with one disk, whose udev record is not new.
fn machine() -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for dir in ["sys/kernel", "sys/block/sda", "run/udev/data"] {
        fs::create_dir_all(root.path().join(dir)).unwrap();
    }
    fs::write(root.path().join("sys/kernel/uevent_seqnum"), "7\n").unwrap();
    udev_wrote(root.path(), SystemTime::UNIX_EPOCH);
    root
}

fn udev_wrote(root: &Path, time: SystemTime) {
    File::open(root.join("run/udev/data")).unwrap().set_modified(time).unwrap();
}

/// Whether a worker that asks now has to list the disks.
fn lists(root: &Path) -> bool {
    lists_since(BootTime(0), root)
}

fn lists_since(earliest: BootTime, root: &Path) -> bool {
    let has_listed = Cell::new(false);
    let list = || {
        has_listed.set(true);
        Index(Vec::new())
    };
    shared(&root.join("index"), earliest, || Generation::read(root), list).unwrap();
    has_listed.get()
}

fn rewrite(root: &Path, change: impl Fn(&mut Listing)) {
    let mut listing = serde_json::from_slice(&fs::read(root.join("index")).unwrap()).unwrap();
    change(&mut listing);
    fs::write(root.join("index"), serde_json::to_vec(&listing).unwrap()).unwrap();
}

#[test]
fn a_listing_is_used_again_only_while_nothing_has_changed() {
    type Change = fn(&Path);
    let changes: [(&str, Change); 7] = [
        ("a uevent", |root| fs::write(root.join("sys/kernel/uevent_seqnum"), "8\n").unwrap()),
        ("a disk before its uevent", |root| fs::create_dir(root.join("sys/block/sdb")).unwrap()),
        ("a record of udev's", |root| udev_wrote(root, SystemTime::UNIX_EPOCH + CLOCK_TICK)),
        ("age", |root| rewrite(root, |it| it.began = it.began - LONGEST_USE)),
        ("another boot", |root| rewrite(root, |it| it.began = BootTime(u64::MAX))),
        ("another version", |root| rewrite(root, |it| it.version += 1)),
        ("damage", |root| fs::write(root.join("index"), "{\"version\":1,").unwrap()),
    ];
    for (name, change) in changes {
        let root = machine();
        assert!(lists(root.path()) && !lists(root.path()), "before {name}");
        change(root.path());
        assert!(lists(root.path()), "after {name}");
    }
}

#[test]
fn no_listing_is_used_again_where_a_change_could_go_unseen() {
    let changes: [fn(&Path); 2] = [
        |root| fs::remove_file(root.join("sys/kernel/uevent_seqnum")).unwrap(),
        |root| udev_wrote(root, SystemTime::now() + Duration::from_secs(3600)),
    ];
    for change in changes {
        let root = machine();
        change(root.path());
        assert!(lists(root.path()) && lists(root.path()));
    }
}

#[test]
fn a_proof_that_authorises_a_detach_uses_no_listing_from_before_it_began() {
    let root = machine();
    assert!(lists(root.path()));
    let began = clock::now();
    assert!(lists_since(began, root.path()) && !lists_since(began, root.path()));
}

#[test]
fn a_disk_that_comes_during_a_listing_is_in_the_next() {
    let root = machine();
    let list = || {
        fs::create_dir(root.path().join("sys/block/sdb")).unwrap();
        Index(Vec::new())
    };
    shared(&root.path().join("index"), BootTime(0), || Generation::read(root.path()), list)
        .unwrap();
    assert!(lists(root.path()));
}

#[test]
fn a_stuck_worker_is_not_waited_for() {
    let root = machine();
    let stuck = File::create(root.path().join("index.lock")).unwrap();
    stuck.lock().unwrap();
    let error =
        shared(&root.path().join("index"), BootTime(0), || None, || unreachable!()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
}

#[test]
fn a_second_path_brings_in_the_disks_that_share_its_other_names() {
    let names = [("serial-b", 3), ("wwid-a", 2), ("serial-b", 2), ("wwid-a", 1), ("serial-c", 4)];
    let index = Index::of(&names.map(|(name, minor)| (Text::new(name), device(minor))));
    let all = BTreeSet::from([1, 2, 3].map(device));
    assert_eq!(index.related([&Text::new("wwid-a")], BTreeSet::new()), all);
    assert_eq!(index.related([], [device(1)].into()), all);
    assert_eq!(index.related([], [device(9)].into()), [device(9)].into());
}

#[test]
fn this_kernel_shows_a_change_when_a_loop_device_is_set_up() {
    let losetup = || std::process::Command::new("/sbin/losetup");
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(1 << 20).unwrap();
    let settled = || {
        std::thread::sleep(2 * CLOCK_TICK);
        Generation::now()
    };
    let generation = || (0..100).find_map(|_| settled()).unwrap();
    let before = generation();
    let made = losetup().args(["--find", "--show"]).arg(image.path()).output().unwrap();
    assert!(made.status.success(), "this test needs root and loop devices: {made:?}");
    let after = generation();
    losetup().arg("--detach").arg(String::from_utf8(made.stdout).unwrap().trim()).status().unwrap();
    assert_ne!(before, after);
}
