//! `config check` and `config show`

use anyhow::Result;
use clap::Subcommand;
use facts::text::{Text, listed};
use serde_json::{Value, json};

use super::output::Output;
use crate::config::manual::inline;
use crate::config::{Config, KEYS};

#[derive(Clone, Copy, Subcommand)]
pub enum Action {
    /// Exit 0 if the configuration is valid, and 2 with the reason if not
    Check,
    /// Print the configuration in effect, with where each value comes from
    Show,
}

/// Every verb loads the configuration, so a bad one never gets this far.
pub fn run(action: Action, config: &Config, out: Output) -> Result<()> {
    match action {
        Action::Check => {
            let files: Vec<Text> = config.files.iter().map(|file| file.as_path().into()).collect();
            out.show(&json!({ "files": files }), || match files.as_slice() {
                [] => "There is no configuration file, so the defaults apply.".to_owned(),
                files => format!("The configuration is valid: {}", listed(files)),
            })
        }
        Action::Show => {
            let mut sections = config.to_json();
            let origins = config.origins.iter().map(|(key, at)| (*key, at.to_string()));
            sections["origins"] = origins.collect();
            out.show(&sections, || as_toml(config))
        }
    }
}

fn as_toml(config: &Config) -> String {
    let (mut lines, values) = (Vec::new(), config.to_json());
    for section in KEYS.chunk_by(|a, b| a.section == b.section) {
        lines.push(format!("[{}]", section[0].section));
        for key in section {
            let origin = config
                .origins
                .get(key.name.as_str())
                .map_or("default".to_owned(), ToString::to_string);
            lines.push(match key.value_in(&values) {
                Value::Null => format!("# {} is not set", key.field),
                value => format!("{} = {}  # {origin}", key.field, inline(value)),
            });
        }
        lines.push(String::new());
    }
    lines.join("\n").trim_end().to_owned()
}
