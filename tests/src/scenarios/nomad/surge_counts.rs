//! Commanded drains that surge, and every way in which the count has to go back. It needs no guest.

use anyhow::{Result, ensure};

use super::super::{gate_says, says, steps};
use super::moves::start_daemon;
use super::solo;
use crate::haproxy::Haproxy;
use crate::ingress::{self, Source};
use crate::local_daemon::LocalDaemon;
use crate::nomad::{Nomad, OLDEST, TOOL};
use crate::site::Site;
use crate::tools::Tool;
use crate::wait_for;

const SOLO: Source = Source::Nomad("solo");
const DIES_ELSEWHERE: &str = "-var 'script=test $NODE = one || exit 1'";
const SLOW_ELSEWHERE: &str = "-var 'script=test $NODE = one || sleep 8'";

struct Cluster<'a> {
    nomad: &'a Nomad<'a>,
    token: String,
}

pub fn current(site: &Site) -> Result<()> {
    story(site, &TOOL)
}

pub fn oldest(site: &Site) -> Result<()> {
    story(site, &OLDEST)
}

fn story(site: &Site, tool: &Tool) -> Result<()> {
    let nomad = &Nomad::start_version(site, tool, false)?;
    let _one = nomad.client("one", 6646)?;
    let it = Cluster { nomad, token: nomad.surge_token("nomad-policy")? };
    let clean = || {
        solo::purge(nomad)?;
        let daemon = it.daemon("")?;
        solo::until_no_record(nomad)?;
        daemon.run(0, "resume")?;
        nomad.set_eligible("one", true)
    };
    steps(
        &[
            &|| it.no_request_fails(),
            &|| it.control(),
            &|| it.extra_dies(""),
            &|| it.extra_dies("-var auto_revert=true"),
            &|| it.no_room(),
            &|| it.crash_and_resume(),
            &|| it.newer_job(),
            &|| it.released_token(),
        ],
        clean,
    )
}

impl<'a> Cluster<'a> {
    fn daemon(&self, extra: &str) -> Result<LocalDaemon<'a>> {
        start_daemon(self.nomad, &self.token, extra)
    }

    fn no_request_fails(&self) -> Result<()> {
        solo::start_on_one(self.nomad, "")?;
        let daemon = self.daemon(&Haproxy::setting())?;
        let plan = daemon.run(0, "drain --dry-run")?;
        ensure!(
            plan.contains("surge: one more instance starts first") && !plan.contains("downtime"),
            plan
        );
        let drain = || daemon.run(0, "drain");
        ingress::during(self.nomad.site, SOLO, "A drain with a surge", drain)?.lost_nothing()?;
        ensure!(solo::count(self.nomad)? == 1, "the drain has ended before the count was back");
        solo::until_back(self.nomad, "spare").map(drop)
    }

    fn control(&self) -> Result<()> {
        solo::start_on_one(self.nomad, "-var surge=false")?;
        let daemon = self.daemon(&Haproxy::setting())?;
        says(
            &daemon.run(0, "drain --dry-run")?,
            "no surge: its meta does not set node_watcher_surge",
        )?;
        let outcome =
            ingress::during(self.nomad.site, SOLO, "A drain without", || daemon.run(0, "drain"))?;
        ensure!(outcome.failed > 0 && outcome.fewest == 0, "nothing fails even without a surge");
        Ok(())
    }

    /// Scaling down beside a failed allocation would stop the healthy one.
    fn extra_dies(&self, flags: &str) -> Result<()> {
        let old = solo::start_on_one(self.nomad, &format!("{DIES_ELSEWHERE} {flags}"))?;
        let daemon = self.daemon("")?;
        says(&daemon.run(1, "drain")?, "has failed, so the old instance is left running")?;
        solo::until_back_with(self.nomad, &old)
    }

    /// The token may not plan, so the lack of room shows only once the job is scaled.
    fn no_room(&self) -> Result<()> {
        let old = solo::start_on_one(self.nomad, "")?;
        self.nomad.set_eligible("spare", false)?;
        let daemon = self.daemon("orchestrator.placement_timeout = '3s'")?;
        let said = daemon.run(1, "drain")?;
        ensure!(
            said.contains("no node for one more allocation") || said.contains("nowhere to go"),
            said
        );
        solo::until_back_with(self.nomad, &old)
    }

    fn crash_and_resume(&self) -> Result<()> {
        let old = solo::start_on_one(self.nomad, SLOW_ELSEWHERE)?;
        let daemon = self.daemon("")?;
        daemon.run(0, "drain --detach")?;
        solo::until_count(self.nomad, 2)?;
        drop(daemon);
        let daemon = self.daemon("")?;
        wait_for("the surge to go on", || {
            let status = serde_json::from_str(&daemon.run(0, "status --json")?)?;
            Ok(gate_says(&status, "surge:solo", "is not yet healthy").then_some(()))
        })?;
        ensure!(self.nomad.get("job/solo")?["Version"] == 1, "it was scaled twice");
        daemon.run(0, "resume")?;
        solo::until_back_with(self.nomad, &old)
    }

    /// Someone submits the job with the very count that the surge has set.
    fn newer_job(&self) -> Result<()> {
        solo::start_on_one(self.nomad, SLOW_ELSEWHERE)?;
        let daemon = self.daemon("")?;
        daemon.run(0, "drain --detach")?;
        solo::until_count(self.nomad, 2)?;
        solo::deploy(self.nomad, "-var count=2 -var release=1")?;
        solo::until_no_record(self.nomad)?;
        ensure!(solo::count(self.nomad)? == 2, "someone else's count was undone");
        self.nomad.site.until_logged(
            "daemon",
            0,
            "someone else has changed the job, so it stays at 2",
        )
    }

    fn released_token(&self) -> Result<()> {
        solo::start_on_one(self.nomad, "")?;
        let daemon = start_daemon(self.nomad, &self.nomad.token, "")?;
        says(&daemon.run(0, "drain --dry-run")?, "no surge: the Nomad token lacks")?;
        says(
            &daemon.run(0, "drain")?,
            "no extra instance can be started, so the old one stops first: the Nomad token lacks",
        )?;
        ensure!(self.nomad.get("job/solo")?["Version"] == 0);
        Ok(())
    }
}
