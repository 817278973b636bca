use std::fs;
use std::path::Path;

use proptest::prelude::*;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::file::{FILE, LogError};
use super::writer::Writer;
use super::*;
use crate::format::HEADER;
use crate::statement::Statement;
use crate::verify::{Flaw, verify};
use crate::*;

fn writer(dir: &Path, machine: &str, boot: &str) -> Writer {
    let cache = watch::Sender::new(FactCache::default());
    let (node, boot_id, machine) = ("node".into(), boot.repeat(32), machine.into());
    Writer { dir: dir.into(), node, boot_id, machine, keep: 4, cache, open: None }
}

impl Writer {
    fn state(&mut self, statement: Statement) -> Result<u64, LogError> {
        self.state_all(vec![statement])
    }
}

fn volume(name: &str) -> Statement {
    let volume = json!({
        "id": name, "type": "block", "role": "managed", "source": name, "devices": [],
        "mount_points": [], "verdict": "mounted", "fenced": false, "writeback": "unknown",
    });
    Statement::Volume { volume: serde_json::from_value(volume).unwrap() }
}

/// `boot-started` and `count` facts more.
fn log_of(count: usize) -> (tempfile::TempDir, Vec<u8>, Vec<Record>) {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = writer(dir.path(), "m", "a");
    for _ in 0..count {
        writer.state(volume("line\nbreak")).unwrap();
    }
    let (bytes, facts) =
        (fs::read(dir.path().join(FILE)).unwrap(), read(dir.path()).unwrap().facts);
    (dir, bytes, facts)
}

fn flaws(facts: &[Record], enrolled: &Record) -> Vec<Flaw> {
    verify(facts, &vec![(enrolled.node.clone(), enrolled.key.clone())], 0)
}

#[test]
fn cut_at_any_byte_of_its_last_record_it_keeps_every_earlier_fact_and_takes_more() {
    let (dir, bytes, facts) = log_of(2);
    let last = bytes[..bytes.len() - 1].iter().rposition(|byte| *byte == b'\n').unwrap() + 1;
    for cut in last..bytes.len() {
        fs::write(dir.path().join(FILE), &bytes[..cut]).unwrap();
        assert_eq!(writer(dir.path(), "m", "a").state(volume("next")).unwrap(), 3, "cut at {cut}");
        let contents = read(dir.path()).unwrap();
        assert_eq!(contents.facts[..2], facts[..2]);
        assert_eq!((contents.damage(), flaws(&contents.facts, &facts[0])), (None, vec![]));
    }
}

#[test]
fn damage_at_any_byte_is_reported_kept_and_costs_no_sequence_number() {
    let (dir, bytes, facts) = log_of(2);
    for at in HEADER.len()..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x01;
        fs::write(dir.path().join(FILE), &damaged).unwrap();
        let (log, contents) =
            super::file::Log::open(dir.path(), |it| assert!(facts.contains(&it))).unwrap();
        assert!(contents.damage().is_some() && log.last_seq >= 3, "byte {at}");
        assert!(fs::read(dir.path().join(FILE)).unwrap().starts_with(&damaged));
    }
}

proptest! {
    #[test]
    fn no_splice_of_a_log_yields_a_fact_that_was_not_written(at: prop::sample::Index, cut in 0..900_usize, junk: Vec<u8>) {
        static LOG: std::sync::LazyLock<(tempfile::TempDir, Vec<u8>, Vec<Record>)> = std::sync::LazyLock::new(|| log_of(3));
        let (_, bytes, facts) = &*LOG;
        let (mut bytes, at) = (bytes.clone(), at.index(bytes.len()));
        bytes.splice(at..bytes.len().min(at + cut), junk);
        let found = crate::format::decode(&bytes).map(|it| it.facts).unwrap_or_default();
        assert!(found.iter().all(|fact| facts.contains(fact)));
    }
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(FILE), "node-watcher-facts 2\nfuture").unwrap();
    let error = writer(dir.path(), "m", "a").ensure_open().unwrap_err();
    assert!(error.to_string().contains("format 2"), "{error}");
    assert_eq!(fs::read(dir.path().join(FILE)).unwrap(), b"node-watcher-facts 2\nfuture");
}

#[test]
fn only_one_daemon_writes() {
    let dir = tempfile::tempdir().unwrap();
    let mut first = writer(dir.path(), "m", "a");
    first.ensure_open().unwrap();
    assert!(matches!(writer(dir.path(), "m", "a").ensure_open(), Err(LogError::Locked { .. })));
}

#[test]
fn verify_finds_forgeries_gaps_disorder_and_strangers() {
    let (_dir, _, facts) = log_of(3);
    let (_other_dir, _, stranger) = log_of(3);
    let pick =
        |order: &[usize]| order.iter().map(|index| facts[*index].clone()).collect::<Vec<_>>();
    assert_eq!(flaws(&pick(&[0, 1, 1, 2, 1, 3]), &facts[0]), []);
    assert_eq!(flaws(&pick(&[0, 3]), &facts[0]), [Flaw::Gap(2, 3)]);
    assert_eq!(flaws(&pick(&[1, 2]), &facts[0]), [Flaw::Gap(1, 1)]);
    assert_eq!(flaws(&pick(&[0, 2, 1]), &facts[0]), [Flaw::Order(2, 3)]);
    assert_eq!(flaws(&stranger[..1], &facts[0]), [Flaw::UnknownKey(1, "node".into())]);
    assert_eq!(flaws(&[facts[0].clone(), stranger[1].clone()], &facts[0]), [Flaw::ChangedKey(2)]);

    let enrolled = vec![(facts[0].node.clone(), facts[0].key.clone())];
    assert_eq!(verify(&facts[2..], &enrolled, 2), []);
    assert_eq!(verify(&stranger[..1], &enrolled, 500), [Flaw::UnknownKey(1, "node".into())]);

    let mut forged: Value = serde_json::to_value(&facts[1]).unwrap();
    forged["volume"]["fenced"] = true.into();
    let forged = [facts[0].clone(), serde_json::from_value(forged).unwrap()];
    assert_eq!(flaws(&forged, &facts[0]), [Flaw::Signature(2)]);
}

#[test]
fn a_trimmed_log_is_bounded_keeps_each_volumes_latest_fact_and_verifies_across_a_rotation() {
    let (dir, _, first) = log_of(1);
    let mut writer = writer(dir.path(), "m", "a");
    let quiet = writer.state(volume("quiet")).unwrap();
    writer.rotate_key().unwrap();
    for _ in 0..60 {
        writer.state(volume("busy")).unwrap();
        let facts = read(dir.path()).unwrap().facts;
        assert!(facts.len() <= 14, "{} facts", facts.len());
        assert_eq!(flaws(&facts, &first[0]), []);
    }
    let mut facts = read(dir.path()).unwrap().facts;
    assert_ne!(facts.last().unwrap().key, first[0].key);
    facts.retain(|fact| fact.seq != quiet);
    assert_eq!(flaws(&facts, &first[0]), [Flaw::Gap(quiet, quiet)]);
}

#[test]
fn a_cloned_image_gets_a_new_key_and_log_and_loses_nothing() {
    let (dir, bytes, before) = log_of(1);
    writer(dir.path(), "another machine", "b").ensure_open().unwrap();
    let after = read(dir.path()).unwrap().facts;
    assert!(after.len() == 1 && after[0].seq == 1 && after[0].key != before[0].key);
    assert_eq!(fs::read(dir.path().join("earlier-1").join(FILE)).unwrap(), bytes);
}

#[test]
fn only_a_new_boot_id_ends_a_boot() {
    let (dir, ..) = log_of(1);
    for boot in ["a", "b", "b"] {
        writer(dir.path(), "m", boot).ensure_open().unwrap();
    }
    let kinds: Vec<&str> =
        read(dir.path()).unwrap().facts.iter().map(|it| it.statement.kind().word()).collect();
    assert_eq!(kinds, ["boot-started", "volume", "boot-ended", "boot-started"]);
}

#[tokio::test]
async fn a_long_log_is_read_and_trimmed_whole_with_little_of_it_in_memory() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = Writer { keep: 100, ..writer(dir.path(), "m", "a") };
    let (cache, quiet) = (writer.cache.subscribe(), writer.state(volume("quiet")).unwrap());
    for _ in 0..8 {
        writer.state_all(vec![volume("busy"); 45]).unwrap();
        let facts = read(dir.path()).unwrap().facts;
        assert!(facts.len() <= 205 && cache.borrow().facts.len() <= 2 * super::cache::LATEST + 3);
        assert!(cache.borrow().facts.iter().any(|it| it.seq == quiet));
        assert_eq!(flaws(&facts, &facts[0]), []);
        for at in (0..facts.len()).step_by(7) {
            let page = FactCache::after(&cache, facts[at].seq, 5).await.unwrap();
            assert_eq!(page, facts[at + 1..facts.len().min(at + 6)]);
        }
    }
}
