//! The timelines on disk: `timelines/NUMBER.json` in the state directory.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use facts::log::files;

use super::record::Timeline;

const DIR: &str = "timelines";
const KEPT: usize = 100;

fn path(state_dir: &Path, number: u64) -> PathBuf {
    state_dir.join(format!("{DIR}/{number}.json"))
}

/// The oldest first.
pub fn numbers(state_dir: &Path) -> Result<Vec<u64>> {
    let dir = state_dir.join(DIR);
    let entries = match fs::read_dir(&dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("reading {}", dir.display()))?,
    };
    let number =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok();
    let mut numbers: Vec<u64> = entries.flatten().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

pub fn load(state_dir: &Path, number: u64) -> Result<Timeline> {
    let path = path(state_dir, number);
    let timeline: Timeline =
        files::load(&path)?.with_context(|| format!("there is no report {number}; see --list"))?;
    let times = [timeline.seconds, timeline.deadline_seconds];
    let is_whole = timeline.gates.iter().all(|lane| !lane.steps.is_empty())
        && times.iter().all(|it| (0.0..1e9).contains(it));
    ensure!(is_whole, "{} is damaged", path.display());
    Ok(timeline)
}

pub fn store(state_dir: &Path, timeline: &Timeline) -> Result<()> {
    fs::create_dir_all(state_dir.join(DIR))?;
    files::store(&path(state_dir, timeline.number), timeline)?;
    let numbers = numbers(state_dir)?;
    let mut old = numbers[..numbers.len().saturating_sub(KEPT)].iter();
    Ok(old.try_for_each(|number| fs::remove_file(path(state_dir, *number)))?)
}
