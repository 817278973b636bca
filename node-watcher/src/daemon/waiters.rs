//! Questions whose answer has to wait for the model: a proof, an unmount, a fence's end.

use model::{Answer, Pending, Refusal};
use tokio::sync::oneshot;

use super::protocol::Reply;
use super::state::{Daemon, Waiter};

impl Daemon {
    pub(super) fn await_answer(
        &mut self,
        request: Result<Pending, Refusal>,
        answer: oneshot::Sender<Reply>,
    ) {
        match request {
            Ok(request) => self.waiters.push(Waiter { request, answer }),
            Err(refusal) => drop(answer.send(Reply::Refused(refusal.to_string()))),
        }
    }

    pub(super) fn serve_waiters(&mut self) {
        for mut waiter in std::mem::take(&mut self.waiters) {
            match self.model.poll(&mut waiter.request) {
                Some(answer) => drop(waiter.answer.send(reply(answer))),
                None if waiter.answer.is_closed() => {}
                None => self.waiters.push(waiter),
            }
        }
    }
}

fn reply(answer: Answer) -> Reply {
    match answer {
        Answer::Volume(volume) => Reply::Volume(volume),
        Answer::Disks(volume, obstacle) => Reply::Disks(volume, obstacle),
        Answer::Done(warning) => Reply::Done(warning),
        Answer::Refused(reason) => Reply::Refused(reason),
    }
}
