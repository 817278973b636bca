//! Several volumes that are out at once.

use super::*;
use crate::provider::{Provider, ProviderKind};
use crate::volume_drains::VolumeRequest;

const MOUNTS: [(&str, u32); 2] = [("/a", 1), ("/b", 2)];

impl Node {
    fn begin_taking_out(&mut self, disk: u32, survey: Survey) {
        let target = MOUNTS[disk as usize - 1].0.into();
        let request =
            VolumeRequest { target, volumes: vec![id(disk)], options: Request::default() };
        self.command(Command::DrainVolumes(request));
        self.finish(&Key::Survey, Ok(surveyed(survey)));
    }

    fn take_out(&mut self, disk: u32, survey: Survey, left: &[(&str, u32)]) {
        self.begin_taking_out(disk, survey);
        let unit = Key::Unit("both.service".into());
        if self.task(&unit).is_some() {
            self.finish(&unit, Ok(inspected(Unit::default())));
            self.finish(&unit, Ok(Done::Finished));
        }
        self.unmounted(disk, left);
        self.wait(70);
        self.let_proofs_fail();
    }

    fn let_proofs_fail(&mut self) {
        for disk in [1, 2] {
            if self.task(&Key::Prove(id(disk))).is_some() {
                self.judge(disk, Verdict::Held { holders: Vec::new() });
            }
        }
        self.sync_facts();
    }

    /// What the resume that is under way would mount and start.
    fn restoring(&mut self) -> Option<Vec<String>> {
        self.let_proofs_fail();
        let Task::Restore(undo) = self.task(&Key::Restore)? else { return None };
        let mounts = undo.mounts.iter().map(|it| &it.mount.point);
        Some(mounts.chain(undo.units.keys()).map(Text::to_string).collect())
    }
}

/// both.service has used both volumes, and was stopped for the first.
fn both_out(providers: Vec<Provider>) -> Node {
    let mut node = Node::with(&MOUNTS, Selection::default());
    let dependents = [1, 2].map(|it| (id(it), vec!["both.service".into()])).into();
    node.take_out(1, Survey { dependents, providers, ..Survey::default() }, &MOUNTS[1..]);
    node.take_out(2, Survey::default(), &[]);
    node
}

fn served_by(disk: u32, unit: &str, needs: &[u32]) -> Provider {
    Provider {
        serves: id(disk),
        kind: ProviderKind::Server,
        process: None,
        workload: None,
        unit: Some(unit.into()),
        needs: needs.iter().copied().map(id).collect(),
    }
}

#[test]
fn one_resume_is_not_taken_for_another() {
    let mut node = both_out(Vec::new());
    node.command(Command::ResumeVolumes("/a".into()));
    assert_eq!(node.restoring().unwrap(), ["/a"]);
    node.command(Command::Resume);
    assert_eq!(node.restoring().unwrap(), ["/b"]);
    node.finish(&Key::Restore, Ok(Done::Finished));
    assert_eq!(node.restoring().unwrap(), ["/a", "both.service"]);
}

#[test]
fn a_unit_is_not_started_while_one_of_its_volumes_has_failed_to_mount() {
    let mut node = both_out(Vec::new());
    node.command(Command::Resume);
    assert_eq!(node.restoring().unwrap(), ["/b"]);
    node.finish(&Key::Restore, Err("bad superblock".into()));
    assert_eq!(node.restoring().unwrap(), ["/a"]);
}

#[test]
fn a_unit_that_waits_for_the_second_volume_remembers_the_first() {
    let mut node = both_out(Vec::new());
    node.command(Command::ResumeVolumes("/a".into()));
    node.restoring().unwrap();
    node.mount(&MOUNTS[..1]);
    node.finish(&Key::Restore, Ok(Done::Finished));
    node.take_out(1, Survey::default(), &[]);
    node.command(Command::ResumeVolumes("/b".into()));
    assert_eq!(node.restoring().unwrap(), ["/b"]);
}

#[test]
fn a_volume_is_not_mounted_while_what_it_is_served_from_is_out() {
    let mut node = both_out(vec![served_by(1, "pool.service", &[2])]);
    node.command(Command::ResumeVolumes("/a".into()));
    assert_eq!(node.restoring(), None);
    let reason = "it needs /b, which is out".to_owned();
    assert_eq!(node.model.volume_drains[0].phase, Phase::ResumeFailed { reason });
}

#[test]
fn order_alone_does_not_stop_what_serves_a_volume_that_stays() {
    let mut node = Node::with(&MOUNTS, Selection::default());
    let later: Vec<Text> = vec!["client.service".into(), "share.service".into()];
    let db = Unit { before: later.clone(), stops_first: later, ..Unit::default() };
    node.begin_taking_out(
        1,
        Survey {
            dependents: [(id(1), vec!["db.service".into()])].into(),
            units: [("db.service".into(), db)].into(),
            providers: vec![served_by(2, "share.service", &[])],
            ..Survey::default()
        },
    );
    assert!(node.task(&Key::Unit("client.service".into())).is_some());
    assert!(node.task(&Key::Unit("share.service".into())).is_none());
}
