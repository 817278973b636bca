//! The keys in words, taken from the manual so that each is described once.

use serde_json::{Value, json};

use super::keys::Key;
use super::{Config, DEFAULT_FILE, KEYS};

const MANUAL: &str = include_str!("../../docs/configuration.md");

impl Key {
    /// Its default, and its meaning.
    pub fn described(&self) -> Option<(String, String)> {
        let name = format!("`{}`", self.name);
        MANUAL.lines().find_map(|line| {
            let cells: Vec<&str> =
                line.strip_prefix("| ")?.strip_suffix(" |")?.split('|').collect();
            let [keys, default, meaning] = cells[..] else { return None };
            keys.contains(&name).then(|| (plain(default), plain(meaning)))
        })
    }
}

/// Markdown without its links and code marks.
fn plain(markdown: &str) -> String {
    let (mut text, mut rest) = (String::new(), markdown.trim());
    while let Some((before, after)) = rest.split_once("](") {
        let (outside, label) = before.rsplit_once('[').unwrap_or(("", before));
        text += &format!("{outside}{label}");
        rest = after.split_once(')').map_or("", |(_, rest)| rest);
    }
    (text + rest).replace('`', "")
}

/// A file in which every key is explained, and none is set.
pub fn example() -> String {
    let defaults = Config::default().to_json();
    let mut text = format!(
        "# Copy this to {DEFAULT_FILE}, and take the \"#\" from what you change.\n\
         # `systemctl reload node-watcher` applies it. See node-watcher.toml(5).\n"
    );
    for section in KEYS.chunk_by(|a, b| a.section == b.section) {
        text += &format!("\n[{}]\n", section[0].section);
        for key in section {
            let (default, meaning) = key.described().unwrap_or_default();
            let (meaning, value) = match key.value_in(&defaults) {
                _ if key.is_optional && default == "unset" => (meaning, "\"\"".to_owned()),
                _ if key.is_optional => {
                    (format!("{meaning} If unset: {default}."), "\"\"".to_owned())
                }
                value => (meaning, inline(value)),
            };
            crate::wrap::folded(&meaning, 96)
                .iter()
                .for_each(|line| text += &format!("## {line}\n"));
            text += &format!("#{} = {value}\n", key.field);
        }
    }
    text
}

/// JSON's strings, booleans and lists are TOML's too.
pub fn inline(value: &Value) -> String {
    let Value::Object(table) = value else { return value.to_string() };
    let pairs = table.iter().map(|(key, value)| format!("{} = {}", json!(key), inline(value)));
    format!("{{{}}}", pairs.collect::<Vec<String>>().join(", "))
}
