//! Feeds each input to the parsers of mountinfo, BTF and the fact log.

#![no_main]

use facts::format;
use host::ebpf::btf;
use host::mountinfo;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(mounts) = mountinfo::parse(bytes) {
        let lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        assert_eq!(mounts.len(), lines.count(), "a mount was skipped");
    }
    if let Ok(btf) = btf::Btf::parse(bytes) {
        let _ = btf.offset("task", "b");
    }
    if let Ok(log) = format::decode(bytes) {
        assert!(log.length <= bytes.len());
    }
    // As JSON, a fact gets past the checksum that a fuzzer cannot guess.
    for fact in format::decode_any(bytes).map(|it| it.facts).unwrap_or_default() {
        let log = [format::HEADER, &format::encode(&fact)].concat();
        let back = format::decode(&log).expect("a log that we wrote").facts;
        assert!(back.len() == 1 && back[0].seq == fact.seq);
        let _ = (fact.is_signed(), fact.statement.sentence());
    }
});
