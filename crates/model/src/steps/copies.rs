//! Copies of a volume in other mount namespaces. Their processes may never have touched the volume,
//! so a copy is first waited for and then unmounted, and only if that fails is anyone stopped.

use std::time::Duration;

use facts::text::listed;
use facts::verdict::{Holder, Verdict};
use facts::volume::VolumeId;

use super::context::Context;
use super::state::CopyState;
use super::survey;
use crate::event::{Event, EventKind};
use crate::gates::volumes::VolumeReason;
use crate::storage::mounts::MountCopy;
use crate::storage::volume::Volume;
use crate::task::{Key, Task};

/// How long a copy gets to go by itself, as that of a container which is starting does.
const PASSING: Duration = Duration::from_secs(5);
/// The copy of an inner volume may have to go first.
const ATTEMPTS: u32 = 6;

/// Returns a reason while the volume has such copies.
pub fn remove(volume: &Volume, cx: &mut Context<'_>) -> Option<VolumeReason> {
    let id = &volume.storage.id;
    let holders = passing_holders(volume, cx);
    if holders.is_empty() {
        return None;
    }
    let schedule = cx.rules.schedule;
    let wait = PASSING.min(schedule.deadline.since(schedule.started) / 4);
    match cx.states.copies.entry(id.clone()).or_insert(CopyState::SeenSince(cx.world.now)).clone() {
        CopyState::SeenSince(since) if !cx.is_past(since + wait) => {}
        _ if !cx.host().daemon_unmounts(volume)
            || cx.world.tasks.failures(&Key::Copies(id.clone())) >= ATTEMPTS =>
        {
            give_up(volume, holders.iter().filter_map(|it| it.namespace), cx);
        }
        CopyState::SeenSince(_) => cx.world.start(Task::FindCopies(volume.subject())),
        CopyState::Found(copies) => {
            let new: Vec<MountCopy> =
                copies.iter().filter(|it| !cx.undo.copies.contains(it)).cloned().collect();
            cx.undo.copies.extend(new.into_iter().filter(|_| !volume.orchestrated));
            cx.world.start(Task::UnmountCopies(id.clone(), copies));
        }
    }
    Some(VolumeReason::AwaitsCopies(holders))
}

pub fn take_found(id: VolumeId, copies: Vec<MountCopy>, cx: &mut Context<'_>) {
    let Some(volume) = cx.world.volumes.get(&id).cloned() else { return };
    let holding = passing_holders(&volume, cx).into_iter().filter_map(|it| it.namespace);
    give_up(&volume, holding.filter(|it| copies.iter().all(|copy| copy.namespace != *it)), cx);
    if !copies.is_empty() {
        cx.states.copies.insert(id, CopyState::Found(copies));
    }
}

/// `left` are the namespaces that still have theirs.
pub fn take_unmounted(id: VolumeId, copies: &[MountCopy], left: &[u64], cx: &mut Context<'_>) {
    let (kept, gone): (Vec<MountCopy>, Vec<MountCopy>) =
        copies.iter().cloned().partition(|it| left.contains(&it.namespace));
    if !gone.is_empty() {
        let places = gone.iter().map(|it| format!("{} in {}", it.mount.point, it.file));
        let message = format!("Unmounted the copy of {}", listed(places));
        cx.world.report(Event::new(EventKind::CopyUnmounted, message));
        cx.world.prove_without_delay(id.clone());
    }
    match kept.is_empty() {
        // Until the next proof, the verdict goes on naming them.
        true => cx.states.copies.insert(id, CopyState::SeenSince(cx.world.now)),
        false => cx.states.copies.insert(id, CopyState::Found(kept)),
    };
}

/// Has the processes in these namespaces stopped like any other holder.
fn give_up(volume: &Volume, namespaces: impl Iterator<Item = u64>, cx: &mut Context<'_>) {
    cx.scope.lasting_namespaces.extend(namespaces);
    if let Verdict::Held { holders } = &volume.verdict {
        survey::take_holders(&volume.storage.id, holders.clone(), cx);
    }
}

fn passing_holders(volume: &Volume, cx: &Context<'_>) -> Vec<Holder> {
    match &volume.verdict {
        Verdict::Held { holders } if cx.is_current(volume) => {
            holders.iter().filter(|it| cx.host().is_passing_copy(it)).cloned().collect()
        }
        _ => Vec::new(),
    }
}
