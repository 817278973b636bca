//! A guide of the manual, whose code blocks a scenario runs one after the other.
//!
//! An `sh` block is a script. In a `console` block, each line that begins with a prompt is a command,
//! and the lines below it are what it printed. Any other block is text for the scenario to use.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::guest::Guest;
use crate::is_recording;

const PROMPTS: [&str; 2] = ["# ", "$ "];
const FENCE: &str = "```";

pub struct Guide {
    file: PathBuf,
    /// Prose and code blocks in turn, so the blocks are at the odd places.
    parts: Vec<String>,
    next: usize,
    /// What the guide leaves to the reader, and the lab's value for it.
    placeholders: Vec<(&'static str, String)>,
}

impl Guide {
    pub fn open(lab: &crate::Lab, name: &str) -> Result<Self> {
        let file = lab.checkout.join(format!("docs/guides/{name}.md"));
        let parts = std::fs::read_to_string(&file)?.split(FENCE).map(str::to_owned).collect();
        Ok(Self { file, parts, next: 1, placeholders: Vec::new() })
    }

    pub fn with(mut self, placeholder: &'static str, value: &str) -> Self {
        self.placeholders.push((placeholder, value.to_owned()));
        self
    }

    /// Runs the next block in a guest.
    pub fn on(&mut self, guest: &mut Guest) -> Result<()> {
        self.run(|script| guest.sh(script))
    }

    /// Has `shell` run each command of the next block.
    pub fn run(&mut self, mut shell: impl FnMut(&str) -> Result<String>) -> Result<()> {
        let at = self.next;
        let (language, body) = self.take()?;
        if language != "console" {
            return shell(&self.filled_in(&body)).map(drop);
        }
        let mut recorded = format!("{language}\n");
        for (line, shown) in commands(&body) {
            let printed = shell(&self.filled_in(&line[PROMPTS[0].len()..]))?;
            ensure!(
                is_recording() || resembles(&shown, &printed),
                "{}: `{line}` now prints:\n{printed}",
                self.file.display()
            );
            for text in [line].into_iter().chain(printed.lines()) {
                recorded += &format!("{}\n", text.trim_end());
            }
        }
        self.parts[at] = recorded;
        Ok(())
    }

    /// The text of the next block.
    pub fn text(&mut self) -> Result<String> {
        let (_, body) = self.take()?;
        Ok(self.filled_in(&body))
    }

    /// Fails if a block has not been run.
    pub fn finish(self) -> Result<()> {
        let left = self.parts.get(self.next);
        ensure!(left.is_none(), "{}: this block was not run: {left:?}", self.file.display());
        if is_recording() {
            std::fs::write(&self.file, self.parts.join(FENCE))?;
        }
        Ok(())
    }

    fn take(&mut self) -> Result<(String, String)> {
        let block = self.parts.get(self.next).and_then(|it| it.split_once('\n'));
        let (language, body) =
            block.with_context(|| format!("{} has no more blocks", self.file.display()))?;
        self.next += 2;
        Ok((language.to_owned(), body.to_owned()))
    }

    fn filled_in(&self, text: &str) -> String {
        self.placeholders.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to))
    }
}

/// Each command's line, with the lines that follow it.
fn commands(block: &str) -> Vec<(&str, Vec<&str>)> {
    let mut commands: Vec<(&str, Vec<&str>)> = Vec::new();
    for line in block.lines() {
        match commands.last_mut() {
            Some((_, shown)) if !PROMPTS.iter().any(|it| line.starts_with(it)) => shown.push(line),
            _ => commands.push((line, Vec::new())),
        }
    }
    commands
}

/// Whether more than half of the guide's lines were printed. Ids, times and bars differ from run to
/// run, so only words of letters count.
fn resembles(shown: &[&str], printed: &str) -> bool {
    let words = |line: &str| -> Vec<String> {
        let has_no_digit = |word: &&str| !word.chars().any(|it| it.is_ascii_digit());
        let letters = |word: &str| word.chars().filter(char::is_ascii_alphabetic).collect();
        let words = line.split_whitespace().filter(has_no_digit).map(letters);
        words.filter(|it: &String| !it.is_empty()).collect()
    };
    let printed: Vec<Vec<String>> = printed.lines().map(words).collect();
    let found = shown.iter().filter(|line| printed.contains(&words(line))).count();
    shown.is_empty() && printed.is_empty() || 2 * found > shown.len()
}

#[cfg(test)]
mod tests {
    use super::resembles;

    #[test]
    fn output_may_differ_in_its_figures_but_not_in_its_words() {
        assert!(resembles(&["stop:a.service  ███ 3.1s passed"], "stop:a.service █ 0.4s passed"));
        assert!(!resembles(&["This node is protected."], "This node is not protected."));
        assert!(!resembles(&[], "a warning") && !resembles(&["done"], ""));
    }
}
