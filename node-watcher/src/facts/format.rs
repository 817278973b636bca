//! The log's bytes: a header line with the version, then a line for each fact, which is its
//! CRC-32 in eight hex digits, a space, and its JSON.

use super::Fact;

pub const HEADER: &[u8] = b"node-watcher-facts 1\n";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it is in format {0}, and this program knows only format 1")]
    Version(u32),
    #[error("it does not begin as a fact log does")]
    NoLog,
}

#[derive(Debug, Default)]
pub struct Contents {
    pub facts: Vec<Fact>,
    /// The numbers of whole lines that are not facts.
    pub damaged_lines: Vec<usize>,
    /// Where the last whole line ends. What follows is a write that never finished, so that
    /// nobody was told of it.
    pub length: usize,
    /// The highest sequence number that may have been given out.
    pub last_seq: u64,
}

pub fn encode(fact: &Fact) -> serde_json::Result<Vec<u8>> {
    let json = serde_json::to_string(fact)?;
    Ok(format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes())).into_bytes())
}

fn decode_line(line: &[u8]) -> Option<Fact> {
    let (sum, json) = line.split_at_checked(9)?;
    let intact = sum == format!("{:08x} ", crc32fast::hash(json)).as_bytes();
    intact.then(|| serde_json::from_slice(json).ok())?
}

pub fn decode(bytes: &[u8]) -> Result<Contents, FormatError> {
    let Some(body) = bytes.strip_prefix(HEADER) else {
        if HEADER.starts_with(bytes) {
            return Ok(Contents::default());
        }
        let first = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let version =
            str::from_utf8(first).ok().and_then(|it| it.strip_prefix("node-watcher-facts "));
        return Err(version
            .and_then(|it| it.parse().ok())
            .map_or(FormatError::NoLog, FormatError::Version));
    };
    let mut contents = Contents { length: HEADER.len(), ..Contents::default() };
    for (index, line) in body.split_inclusive(|byte| *byte == b'\n').enumerate() {
        let (record, end) = line.split_at(line.len() - 1);
        match decode_line(record) {
            Some(fact) if end == b"\n" => {
                contents.last_seq = fact.seq;
                contents.facts.push(fact);
            }
            None if end != b"\n" => break,
            // Damage may have run several facts together. No fact is as short as 100 bytes.
            _ => {
                contents.last_seq += 1 + line.len() as u64 / 100;
                contents.damaged_lines.push(index + 2);
            }
        }
        contents.length += line.len();
    }
    Ok(contents)
}

impl Contents {
    pub fn damage(&self) -> Option<String> {
        let lines = crate::text::listed(&self.damaged_lines);
        (!lines.is_empty())
            .then(|| format!("the fact log is damaged, and has lost facts, at line {lines}"))
    }
}
