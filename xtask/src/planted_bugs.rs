//! Shows that the model's tests can fail. Each bug is planted in a copy of the checkout.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use lab::shell::output;

use crate::{cargo, checkout, setup, target_dir};

const MODEL: &str = "crates/model/src";
const SIMULATION: &str = "the_promises_hold_for_every_seed";

struct Bug {
    name: &'static str,
    file: &'static str,
    right: &'static str,
    wrong: &'static str,
}

#[rustfmt::skip]
const BUGS: &[Bug] = &[
    Bug { name: "a proof is kept past its epoch", file: "storage/inventory.rs",
        right: "volume.epoch == epoch && !volume.is_mounted()", wrong: "!volume.is_mounted()" },
    Bug { name: "gone is told before the log has it", file: "world/proving.rs",
        right: r#"Verdict::unknown("its proof is being recorded")"#, wrong: "now.verdict.clone()" },
    Bug { name: "a detach rests on no fresh proof", file: "steps/proof.rs",
        right: "is_current && !is_stale && !fence =>", wrong: "is_current =>" },
    Bug { name: "a volume is mounted before the retraction", file: "drain/resume.rs",
        right: "is_busy || is_fenced || self.authorisation.stands", wrong: "is_busy" },
    Bug { name: "someone else's cordon is lifted", file: "world/cluster.rs",
        right: "only_forget: mark == Mark::Superseded", wrong: "only_forget: false" },
    Bug { name: "there is no deadline", file: "drain/advance.rs",
        right: "cx.world.now >= cx.rules.schedule.deadline", wrong: "false" },
    Bug { name: "a detach is authorised outside a shutdown", file: "plan/rules.rs",
        right: "self.is_shutdown() && !self.is_in_place()", wrong: "!self.is_in_place()" },
    Bug { name: "a restart forgets the drain", file: "model.rs",
        right: "SavedState::new(volumes, self.drain.as_ref(),", wrong: "SavedState::new(volumes, None," },
    Bug { name: "a torn mount table is taken as complete", file: "storage/inventory.rs",
        right: "self.in_sync = table.complete", wrong: "self.in_sync = true" },
];

pub fn run() -> Result<()> {
    let copy = setup::cache_dir()?.join("planted-bugs");
    copy_checkout(&copy)?;
    ensure!(passes(&copy, &[], "0..300")?, "the model's tests fail with no bug planted");
    let mut missed: Vec<&str> = Vec::new();
    for bug in BUGS {
        let file = copy.join(MODEL).join(bug.file);
        let source = fs::read_to_string(&file)?;
        fs::write(&file, bug.planted_in(&source)?)?;
        let result = if !passes(&copy, &[SIMULATION], "0..10000")? {
            "caught by the simulation"
        } else if !passes(&copy, &["--skip", SIMULATION], "")? {
            "caught by a unit test"
        } else {
            missed.push(bug.name);
            "MISSED"
        };
        println!("{:<44} {result}", bug.name);
        fs::write(&file, source)?;
    }
    ensure!(missed.is_empty(), "no test notices that {}", missed.join("; "));
    Ok(())
}

impl Bug {
    fn planted_in(&self, source: &str) -> Result<String> {
        let count = source.matches(self.right).count();
        ensure!(
            count == 1,
            "{} has `{}` {count} times; update planted_bugs.rs",
            self.file,
            self.right
        );
        Ok(source.replace(self.right, self.wrong))
    }
}

fn copy_checkout(copy: &Path) -> Result<()> {
    if copy.exists() {
        fs::remove_dir_all(copy)?;
    }
    let files = output(Command::new("git").current_dir(checkout()).args([
        "ls-files",
        "-z",
        "--cached",
        "--others",
        "--exclude-standard",
    ]))?;
    for file in files.split('\0').filter(|file| checkout().join(file).is_file()) {
        fs::create_dir_all(copy.join(file).parent().unwrap_or(copy))?;
        fs::copy(checkout().join(file), copy.join(file))?;
    }
    Ok(())
}

/// A bug that does not compile is an error, and not a catch.
fn passes(copy: &Path, filter: &[&str], seeds: &str) -> Result<bool> {
    let test = || {
        let mut command = cargo();
        // Cargo could take the copy's build for the checkout's, so it gets a directory of its own.
        command
            .current_dir(copy)
            .env("CARGO_TARGET_DIR", target_dir().join("planted-bugs"))
            .env("SEEDS", seeds);
        command.args(["test", "--locked", "-p", "node-watcher-model"]);
        command
    };
    output(test().arg("--no-run"))?;
    Ok(test().arg("--").args(filter).output()?.status.success())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bug_has_its_place_in_the_model() {
        for bug in BUGS {
            let source = fs::read_to_string(checkout().join(MODEL).join(bug.file)).unwrap();
            assert_ne!(bug.planted_in(&source).unwrap(), source);
        }
    }
}
