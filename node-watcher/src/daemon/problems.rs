//! What the daemon lacks or doubts. Each problem is said once in the journal, and stays in
//! `status` until it is over.

use model::event::{Event, EventKind};

use super::input::Topic;
use super::state::Daemon;

impl Daemon {
    /// None ends the topic's problem.
    pub(super) fn note(&mut self, topic: Topic, problem: Option<String>) {
        match problem {
            None => drop(self.problems.remove(&topic)),
            Some(problem) if self.problems.get(&topic) == Some(&problem) => {}
            Some(problem) => {
                self.report(Event::new(EventKind::Degraded, format!("Degraded: {problem}")));
                self.problems.insert(topic, problem);
            }
        }
    }

    pub(super) fn note_failure<T>(
        &mut self,
        topic: Topic,
        what: &str,
        result: Result<T, impl std::fmt::Display>,
    ) -> Option<T> {
        let error = result.as_ref().err().map(facts::text::one_line);
        self.note(topic, error.map(|error| format!("{what}: {error}")));
        result.ok()
    }
}
