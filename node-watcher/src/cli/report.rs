//! `report`

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use facts::text::{Text, one_line};
use serde_json::{Value, json};

use super::output::{Output, spoken, table, terminal_width};
use crate::config::Config;
use crate::timeline::{archive, chart, page};

#[derive(Args)]
pub struct Options {
    /// A number from --list [default: the latest]
    number: Option<u64>,
    /// List the shutdowns and drains that are kept
    #[arg(long, conflicts_with_all = ["number", "html"])]
    list: bool,
    /// Write it as one HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Options {
    pub fn writes_a_file(&self) -> bool {
        self.html.is_some()
    }
}

pub fn run(config: &Config, options: &Options, out: Output) -> Result<()> {
    let numbers = archive::numbers(&config.daemon.state_dir)?;
    if options.list {
        return list(config, &numbers, out);
    }
    let number = options.number.or(numbers.last().copied());
    let timeline = archive::load(
        &config.daemon.state_dir,
        number.context("this node has had no shutdown or drain yet")?,
    )?;
    let Some(path) = &options.html else {
        let width = terminal_width().map_or(100, usize::from);
        return out.show(&timeline.to_json(), || chart::draw(&timeline, width));
    };
    let name = Text::from(path.as_path());
    // It names processes and paths, as the fact log does.
    let file =
        std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    let written = file.and_then(|mut file| file.write_all(page::render(&timeline).as_bytes()));
    written.with_context(|| format!("writing {name}"))?;
    out.done(&format!("Wrote {name}"))
}

fn list(config: &Config, numbers: &[u64], out: Output) -> Result<()> {
    let (mut entries, mut rows) = (Vec::<Value>::new(), Vec::new());
    for number in numbers {
        match archive::load(&config.daemon.state_dir, *number) {
            Ok(it) => {
                let [took, longest] = [
                    spoken(it.seconds),
                    it.longest().map(|it| it.0.title.clone()).unwrap_or_default(),
                ];
                entries.push(json!({ "number": number, "began": it.began, "trigger": it.trigger, "outcome": it.ending(), "seconds": it.seconds }));
                rows.push([
                    number.to_string(),
                    it.began.clone(),
                    it.trigger.clone(),
                    it.ending().to_owned(),
                    took,
                    longest,
                ]);
            }
            Err(error) => eprintln!("node-watcher: {}", one_line(error)),
        }
    }
    out.show(&json!({ "reports": entries }), || match rows.is_empty() {
        true => "This node has had no shutdown or drain yet.".to_owned(),
        false => table(
            [["N", "BEGAN", "WHAT", "OUTCOME", "TOOK", "LONGEST"].map(String::from)]
                .into_iter()
                .chain(rows),
        ),
    })
}
