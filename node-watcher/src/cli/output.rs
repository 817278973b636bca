//! Printing, for people or as JSON.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use comfy_table::{ColumnConstraint, ContentArrangement, Table};
use facts::text::one_line;
use serde::Serialize;
use serde_json::json;

/// The exit status for a bad command line or configuration.
pub const USAGE: u8 = 2;

/// A column no wider than this is never folded.
const LONGEST_WORD: u16 = 14;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` as one line of JSON, or else the text.
    pub fn show(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let line = if self.json { serde_json::to_string(value)? } else { text() };
        match writeln!(io::stdout(), "{line}") {
            // The reader has seen enough. This is the status that SIGPIPE would have given.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(141),
            result => Ok(result?),
        }
    }

    pub fn done(self, message: &str) -> Result<()> {
        self.show(&json!({ "message": message }), || format!("{message}."))
    }

    pub fn fail(self, error: impl Display, status: u8) -> ExitCode {
        let error = one_line(error);
        eprintln!("node-watcher: {error}");
        if self.json {
            let _ = self.show(&json!({ "error": error }), String::new);
        }
        ExitCode::from(status)
    }
}

/// None if the output goes to a pipe or a file.
pub fn terminal_width() -> Option<u16> {
    console::Term::stdout().size_checked().map(|(_, columns)| columns)
}

/// Columns without rules, as `grep` and `awk` like them. Only on a terminal is a long cell folded.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).add_rows(rows);
    if let Some(width) = terminal_width() {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
    }
    let widths = table.column_max_content_widths();
    for (column, width) in table.column_iter_mut().zip(widths) {
        column.set_padding((0, 2));
        if width <= LONGEST_WORD {
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
    }
    table.trim_fmt()
}

pub fn spoken(seconds: f64) -> String {
    model::time::spoken(std::time::Duration::from_secs_f64(seconds))
}
