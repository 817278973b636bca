//! The log's bytes: a header line with the version, then a line for each fact, which is its
//! CRC-32 in eight hex digits, a space, and its JSON.

use std::io::{self, BufRead};

use serde_json::Value;

use crate::Record;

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
    pub facts: Vec<Record>,
    /// The numbers of whole lines that are not facts.
    pub damaged_lines: Vec<usize>,
    /// Where the last whole line ends. What follows is a write that never finished, so that
    /// nobody was told of it.
    pub length: usize,
    /// The highest sequence number that may have been given out.
    pub last_seq: u64,
}

pub fn encode(record: &Record) -> Vec<u8> {
    format!("{:08x} {}", crc32fast::hash(record.json.as_bytes()), record.to_line()).into_bytes()
}

/// Without its newline.
pub(crate) fn decode_line(line: &[u8]) -> Option<Record> {
    let (sum, json) = line.split_at_checked(9)?;
    let intact = sum == format!("{:08x} ", crc32fast::hash(json)).as_bytes();
    intact.then(|| serde_json::from_slice(json).ok())?
}

pub fn decode(bytes: &[u8]) -> Result<Contents, FormatError> {
    let mut facts = Vec::new();
    let scanned = scan(bytes, |fact| facts.push(fact)).map_err(|_| FormatError::NoLog)?;
    Ok(Contents { facts, ..scanned? })
}

/// Hands each fact to `visit`, and keeps none. The outer error is that of reading.
pub fn scan(
    mut log: impl BufRead,
    mut visit: impl FnMut(Record),
) -> io::Result<Result<Contents, FormatError>> {
    let mut line = Vec::new();
    log.read_until(b'\n', &mut line)?;
    if line != HEADER {
        if HEADER.starts_with(&line) {
            return Ok(Ok(Contents::default()));
        }
        let first = str::from_utf8(line.strip_suffix(b"\n").unwrap_or(&line)).ok();
        let version = first.and_then(|it| it.strip_prefix("node-watcher-facts ")?.parse().ok());
        return Ok(Err(version.map_or(FormatError::NoLog, FormatError::Version)));
    }
    let mut contents = Contents { length: HEADER.len(), ..Contents::default() };
    for number in 2.. {
        line.clear();
        log.read_until(b'\n', &mut line)?;
        let Some((end, record)) = line.split_last() else { break };
        match decode_line(record) {
            Some(fact) if *end == b'\n' => {
                contents.last_seq = fact.seq;
                visit(fact);
            }
            None if *end != b'\n' => break,
            // Damage may have run several facts together. No fact is as short as 100 bytes.
            _ => {
                contents.last_seq = contents.last_seq.saturating_add(1 + line.len() as u64 / 100);
                contents.damaged_lines.push(number);
            }
        }
        contents.length += line.len();
    }
    Ok(Ok(contents))
}

/// A log's file, or what `facts --json`, a webhook or /v1/facts gave.
pub fn decode_any(bytes: &[u8]) -> Result<Contents, String> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    if bytes.starts_with(b"node-watcher-facts ") {
        // A copy may have lost its last newline, or gained white space. Its last fact may be
        // the one that takes the others back, so a line that is cut short counts as damage.
        let text = String::from_utf8_lossy(bytes);
        let lines: String =
            text.trim_end().lines().flat_map(|line| [line.trim_end(), "\n"]).collect();
        return decode(lines.as_bytes()).map_err(|error| error.to_string());
    }
    let mut facts = Vec::new();
    for value in serde_json::Deserializer::from_slice(bytes).into_iter::<Value>() {
        let mut value =
            value.map_err(|error| format!("it is neither a fact log nor JSON: {error}"))?;
        let page = value.get_mut("facts").map(Value::take);
        let values = match page.unwrap_or(value) {
            Value::Array(values) => values,
            value => vec![value],
        };
        for value in values {
            let fact = serde_json::from_value(value);
            facts.push(
                fact.map_err(|error| format!("entry {} is no fact: {error}", facts.len() + 1))?,
            );
        }
    }
    Ok(Contents { facts, ..Contents::default() })
}

impl Contents {
    pub fn damage(&self) -> Option<String> {
        let lines = crate::text::listed(&self.damaged_lines);
        (!lines.is_empty())
            .then(|| format!("the fact log is damaged, and has lost facts, at line {lines}"))
    }
}
