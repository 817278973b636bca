//! What the model makes of a task's result.

use facts::statement::Statement;
use facts::verdict::{Verdict, Writeback};

use crate::event::{Event, EventKind};
use crate::model::Model;
use crate::steps::state::CordonState;
use crate::steps::{results, survey};
use crate::storage::inspection::{Closing, Unmounted};
use crate::storage::volume::Epoch;
use crate::task::{Done, Key, Task, Ticket};
use crate::volume_drains::current;

impl Model {
    pub(crate) fn finished(&mut self, ticket: Ticket, result: Result<Done, String>) {
        let world = &mut self.world;
        let Some(task) = world.tasks.finish(ticket) else { return };
        let key = task.key();
        let draining =
            current(&mut self.drain, &mut self.volume_drains).filter(|drain| drain.is_draining());
        match (task, result, draining) {
            (Task::Record { statement, epoch }, result, _) => {
                let seq = match result {
                    Ok(Done::Recorded(seq)) => Ok(seq),
                    other => Err(failure(other)),
                };
                self.recorded(statement, epoch, seq);
            }
            (Task::Restore(_), result, _) => {
                if let Some(drain) = current(&mut self.drain, &mut self.volume_drains) {
                    drain.restored(result.err(), world);
                }
            }
            (Task::Prove { subject, epoch, began, .. }, result, draining) => {
                let mut judgement = match result {
                    Ok(Done::Judged(judgement)) => *judgement,
                    other => Verdict::unknown(failure(other)).into(),
                };
                if let Verdict::Held { holders } = &mut judgement.verdict {
                    world.attribute(holders);
                    if let Some(drain) = draining {
                        survey::take_holders(
                            &subject.storage.id,
                            holders.clone(),
                            &mut drain.context(world),
                        );
                    }
                }
                world.take_judgement(&subject.storage.id, epoch, began, judgement);
            }
            (Task::Unmount { volume, .. }, result, draining) => {
                let Unmounted { writeback, error } = match result {
                    Ok(Done::Unmounted(unmounted)) => unmounted,
                    other => Unmounted { error: Some(failure(other)), ..Unmounted::default() },
                };
                // The kernel reports a failed write-back only once, so that verdict stays.
                if let Some(volume) =
                    world.volumes.get_mut(&volume).filter(|it| it.writeback != Writeback::Failed)
                    && (writeback == Writeback::Failed || error.is_none() && !volume.is_mounted())
                {
                    volume.writeback = writeback;
                }
                if let Some(drain) = draining.filter(|_| error.is_some()) {
                    drain.execution.scope.survey_again();
                }
                world.tasks.back_off(key, error, world.now);
            }
            (Task::Identify { subject, epoch }, result, _) => {
                let volume =
                    world.volumes.get_mut(&subject.storage.id).filter(|it| it.epoch == epoch);
                if let (Some(volume), Ok(Done::Identified(storage))) = (volume, result) {
                    (volume.storage, volume.is_identified) = (*storage, true);
                    world.network_changed = true;
                    // A pause that grew with each mount would soon outlast a short one.
                    return world.tasks.clear(&key);
                }
                world.tasks.back_off(key, None, world.now);
            }
            (Task::Audit { subject, epoch }, Ok(Done::Audited(mut holders)), _) => {
                holders.iter_mut().for_each(|holders| world.attribute(holders));
                world.audited(&subject.storage.id, epoch, holders);
            }
            (Task::Audit { .. } | Task::Uncordon { .. }, Err(error), _) => {
                world.tasks.back_off(key, Some(error), world.now);
            }
            (Task::Uncordon { only_forget }, Ok(_), _) => {
                world.tasks.clear(&key);
                world.cluster.read_afresh();
                let message = match only_forget {
                    true => {
                        "Someone else has changed whether this node takes work, so that is left to them"
                    }
                    false => "Lifted our cordon: this node takes work again",
                };
                world.report(Event::new(EventKind::Uncordoned, message));
            }
            (Task::ReadClaims { volume, csi_metadata }, result, _) => {
                let volume =
                    world.volumes.get_mut(&volume).filter(|it| it.csi_metadata == csi_metadata);
                match (volume, result) {
                    (Some(volume), Ok(Done::Claims(claims))) => {
                        claims.into_iter().for_each(|claim| claim.join(&mut volume.claims));
                        volume.csi_metadata_read = true;
                        world.tasks.clear(&key);
                    }
                    (Some(volume), _) if world.tasks.failures(&key) >= 5 => {
                        volume.csi_metadata_read = true
                    }
                    (_, result) => world.tasks.back_off(key, result.err(), world.now),
                }
            }
            (Task::Cordon, Ok(_), draining) => {
                world.tasks.clear(&key);
                // Only a list that is read from now on is sure to have every workload.
                world.cluster.read_afresh();
                if let Some(drain) = draining {
                    drain.execution.states.cordon = CordonState::Done;
                }
            }
            (Task::PostDrainAction { action, .. }, result, _) => {
                if let Some(drain) = &mut self.drain {
                    drain.post_drain_action_ran(action, result.err(), world);
                }
            }
            (Task::ListDisks, Ok(Done::Disks(attached)), _) => {
                world.tasks.clear(&key);
                world.take_disks(&attached);
            }
            (Task::InspectStack(storage), Ok(Done::Stacks(stacks)), _)
                if stacks.iter().any(|it| it.carries(&storage)) =>
            {
                world.tasks.clear(&key);
                world.stacks.extend(stacks);
            }
            (Task::ListDisks | Task::InspectStack(_), other, _) => {
                world.disks_changed |= key == Key::Disks;
                world.tasks.back_off(key, Some(failure(other)), world.now);
            }
            (Task::CloseMappings { volume, stack }, result, _) => {
                let closing = match result {
                    Ok(Done::Closed(closing)) => closing,
                    other => Closing { error: Some(failure(other)), ..Closing::default() },
                };
                world.mappings_closed(&volume, &stack, closing);
            }
            (Task::OpenMappings { volume, .. }, result, _) => {
                let drain = self
                    .drain
                    .iter_mut()
                    .chain(&mut self.volume_drains)
                    .find(|it| it.execution.undo.closed.contains(&volume));
                world.mappings_opened(
                    &volume,
                    result.as_ref().err().map(String::as_str),
                    drain.is_some(),
                );
                if let (Err(error), Some(drain)) = (result, drain) {
                    drain.restored(Some(error), world);
                }
            }
            (Task::Reach(_), Ok(Done::Reached(lost)), _) => world.take_paths(&lost),
            (Task::FindRemoved(_), Ok(Done::Removed(mut removed)), None) => {
                // A drain's facts, and its `resume`, may rest on any of its volumes.
                let drains = || self.drain.iter().chain(&self.volume_drains);
                removed.retain(|(id, _)| !drains().any(|it| it.execution.scope.is_chosen(id)));
                world.take_removed(removed);
            }
            (Task::Reach(_) | Task::FindRemoved(_), ..) => {}
            (Task::Unfence { volume, .. }, Ok(_), _) => {
                world.tasks.clear(&key);
                world.fence_lowered(&volume);
            }
            (Task::Unfence { .. }, Err(error), _) => {
                world.tasks.back_off(key, Some(error), world.now)
            }
            (Task::SignalProcess { process, name, kill }, result, _) => {
                let signal = if kill { "SIGKILL" } else { "SIGTERM" };
                let message = match &result {
                    Ok(_) => format!(
                        "Sent {signal} to {name}[{}], which was left holding a volume",
                        process.pid
                    ),
                    Err(error) => {
                        format!("Cannot send {signal} to {name}[{}]: {error}", process.pid)
                    }
                };
                if world.tasks.failures(&key) == 0 {
                    world.report(Event::new(EventKind::Signalled, message));
                }
                world.tasks.back_off(key, result.err(), world.now);
            }
            (Task::Termination { target, step }, result, _) => {
                world.take_termination_result(&target, step, result)
            }
            // The view that shows it done may be a moment in coming.
            (Task::Serve { .. } | Task::Include, result, _) => {
                world.tasks.back_off(key, result.err(), world.now);
            }
            (task, result, Some(drain)) => {
                results::take_result(task, result, &mut drain.context(world))
            }
            (_, _, None) => {}
        }
    }

    fn recorded(&mut self, statement: Statement, epoch: Epoch, seq: Result<u64, String>) {
        let can_hold = self.can_hold();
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
                world.volume_recorded(*volume, epoch, seq.err());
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
                    (Ok(_), Some(drain)) => drain.retraction_recorded(can_hold, world),
                    (seq, _) => world.tasks.back_off(key, seq.err(), world.now),
                }
            }
            _ => world.report(event),
        }
    }
}

fn failure(result: Result<Done, String>) -> String {
    result.map_or_else(|error| error, |done| format!("an unexpected answer: {done:?}"))
}
