//! `config check` and `config show`

use anyhow::Result;
use clap::Subcommand;
use serde_json::{Value, json};

use super::output::Output;
use crate::config::manual::inline;
use crate::config::{Config, KEYS};
use crate::text::{Text, listed};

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
            let mut sections = json!({});
            for key in KEYS {
                sections[key.section()][key.field()] = (key.show)(config);
            }
            let origins = config.origins.iter().map(|(key, at)| (*key, at.to_string()));
            sections["origins"] = origins.collect();
            out.show(&sections, || as_toml(config))
        }
    }
}

fn as_toml(config: &Config) -> String {
    let mut lines = Vec::new();
    for section in KEYS.chunk_by(|a, b| a.section() == b.section()) {
        lines.push(format!("[{}]", section[0].section()));
        for key in section {
            let origin =
                config.origins.get(key.name).map_or("default".to_owned(), ToString::to_string);
            lines.push(match (key.show)(config) {
                Value::Null => format!("# {} is not set", key.field()),
                value => format!("{} = {}  # {origin}", key.field(), inline(&value)),
            });
        }
        lines.push(String::new());
    }
    lines.join("\n").trim_end().to_owned()
}
