//! What the model makes of a task's result.

use super::Model;
use super::drain::Phase;
use super::event::{Event, EventKind};
use super::fact::Statement;
use super::task::{Done, Key, Task, Ticket};
use super::verdict::Verdict;
use super::volume::Epoch;

impl Model {
    pub(super) fn finished(&mut self, ticket: Ticket, result: Result<Done, String>) {
        let world = &mut self.world;
        let Some(task) = world.tasks.finish(ticket) else { return };
        let key = task.key();
        let draining = self.drain.as_mut().filter(|drain| drain.is_draining());
        match (task, result, draining) {
            (Task::Record { statement, epoch }, result, _) => {
                let seq = result.and_then(|done| match done {
                    Done::Recorded(seq) => Ok(seq),
                    other => Err(format!("an unexpected answer: {other:?}")),
                });
                self.recorded(statement, epoch, seq);
            }
            (Task::Restore(_), result, _) => self.restored(result.err()),
            (Task::Prove { subject, epoch, began }, result, draining) => {
                let mut verdict = match result {
                    Ok(Done::Judged(verdict)) => verdict,
                    Ok(other) => Verdict::unknown(format!("an unexpected answer: {other:?}")),
                    Err(error) => Verdict::unknown(error),
                };
                if let Verdict::Held { holders } = &mut verdict {
                    world.attribute(holders);
                    if let Some(drain) = draining {
                        drain.take_holders(&subject.storage.id, holders.clone(), world);
                    }
                }
                world.take_verdict(&subject.storage.id, epoch, began, verdict);
            }
            (_, _, None) => {}
            (task, Err(error), Some(drain)) => {
                if matches!(task, Task::Unmount { .. }) {
                    drain.unmount_failed();
                }
                world.tasks.set_back(key, Some(error), world.now);
            }
            // What these were meant to bring about is seen elsewhere. If it is not, they are
            // repeated, and the pause keeps that from becoming a spin.
            (Task::SignalUnit { .. } | Task::Unmount { .. }, Ok(_), _) => {
                world.tasks.set_back(key, None, world.now);
            }
            (Task::StopUnit { unit, .. }, Ok(_), Some(drain)) => {
                world.tasks.set_back(key, None, world.now);
                drain.unit_stopped(unit);
            }
            (task, Ok(done), Some(drain)) => {
                world.tasks.clear(&key);
                match (task, done) {
                    (Task::Survey(_), Done::Surveyed(survey)) => drain.take_survey(survey, world),
                    (Task::Announce { .. }, _) => drain.announcement_made(),
                    (Task::InspectUnit(name), Done::Inspected(unit)) => {
                        drain.unit_inspected(name, unit);
                    }
                    _ => {}
                }
            }
        }
    }

    fn recorded(&mut self, statement: Statement, epoch: Epoch, seq: Result<u64, String>) {
        let world = &mut self.world;
        let event = match &seq {
            Ok(seq) => {
                let message = format!("Fact {seq}: {}", statement.sentence());
                Event { seq: Some(*seq), ..Event::new(EventKind::Fact, message) }
            }
            // The statement itself stays out of this: an unrecorded `gone` is told to nobody.
            Err(error) => {
                let message = format!("Cannot record a {} fact: {error}", statement.kind());
                Event::new(EventKind::FactLost, message)
            }
        };
        let key = Key::NodeFact(statement.kind());
        match statement {
            Statement::Volume { volume } => {
                world.report(if seq.is_ok() { event.about(&volume) } else { event });
                world.volume_recorded(volume, epoch, seq.err());
            }
            Statement::Final(summary) => {
                world.report(Event { outcome: Some(summary.outcome), ..event });
                if let Some(drain) = &mut self.drain {
                    drain.final_recorded(seq, world);
                }
            }
            Statement::Retraction { .. } => {
                world.report(event);
                match (seq, &mut self.drain) {
                    (Ok(_), Some(drain)) => drain.retraction_recorded(),
                    (seq, _) => world.tasks.set_back(key, seq.err(), world.now),
                }
            }
            Statement::BootStarted => world.report(event),
        }
    }

    fn restored(&mut self, error: Option<String>) {
        let Some(drain) = self.drain.as_mut().filter(|it| it.phase == Phase::Resuming) else {
            return;
        };
        let Some(reason) = error else {
            self.drain = None;
            let message = "The drain is undone: this node is back in service";
            return self.world.report(Event::new(EventKind::Resumed, message));
        };
        let message = format!("Cannot resume: {reason}. Mend that, then run `node-watcher resume`");
        self.world.report(Event::new(EventKind::ResumeFailed, message));
        drain.phase = Phase::ResumeFailed { reason };
    }
}
