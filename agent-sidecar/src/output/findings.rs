//! What is wrong with output now, for `sidelight doctor`.

use std::collections::BTreeMap;

use sidelight_proto::v1::{Finding, Severity};
use tokio::sync::watch;

use super::schedule::Key;
use super::search::{MAX_DIRECTORIES, MAX_ENTRIES, MAX_FILES};
use super::stream::{POLL_INTERVAL, Stream};
use crate::file_events::InotifyFailure;
use crate::finding::finding;
use crate::limits::Limit;

/// The agent's status has room for 100, and the usage half needs its share.
const MAX_FINDINGS: usize = 20;

const MANY_FINDINGS: Limit =
    Limit { problem: "not all findings about output are shown", remedy: "the sidecar's log has them all" };

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Link,
    Backlog,
    Watches,
    /// The last loss with this code whose cause is over.
    Past(String),
    File(Key),
    Search(String),
}

pub(super) struct Findings {
    open: BTreeMap<Subject, Finding>,
    published: watch::Sender<Vec<Finding>>,
}

impl Findings {
    pub(super) fn new(published: watch::Sender<Vec<Finding>>) -> Self {
        Self { open: BTreeMap::new(), published }
    }

    pub(super) fn set(&mut self, subject: Subject, finding: Option<Finding>) {
        if self.open.get(&subject) == finding.as_ref() {
            return;
        }
        if let Some(finding) = finding {
            tracing::warn!("{}; {}", finding.problem, finding.remedy);
            self.open.insert(subject, finding);
        } else {
            self.open.remove(&subject);
        }
        self.publish();
    }

    /// The subject is gone, but what it cost is still missing.
    pub(super) fn keep_as_past(&mut self, subject: &Subject) {
        let Some(mut past) = self.open.remove(subject) else { return };
        past.set_severity(Severity::Warning);
        past.remedy.push_str("; restart the sidecar to clear this finding");
        self.open.insert(Subject::Past(past.code.clone()), past);
        self.publish();
    }

    fn publish(&self) {
        let mut shown: Vec<_> = self.open.values().take(MAX_FINDINGS).cloned().collect();
        let more = self.open.len() - shown.len();
        shown.extend((more > 0).then(|| MANY_FINDINGS.finding(&format!("there are {more} more"))));
        self.published.send_replace(shown);
    }
}

pub(super) fn of_stream(stream: &Stream) -> Option<Finding> {
    let Stream { file, container_id, .. } = stream;
    if let Some((error, _)) = &stream.error {
        return Some(finding(
            Severity::Error,
            "output-unreadable",
            format!("{file:?} of run {container_id} cannot be read: {error}"),
            "run the sidecar as root or with CAP_DAC_READ_SEARCH, with /proc mounted and descriptors to spare",
        ));
    }
    stream.follower.refusal.map(|why| {
        let problem = format!("{file:?} of run {container_id} is not read because {why}");
        finding(Severity::Error, "output-unsafe", problem, "have the task write to a plain file of its own")
    })
}

pub(super) fn link_failed(error: String) -> Finding {
    let remedy = "output waits in the sandboxes until this is put right";
    finding(Severity::Error, "output-stalled", format!("output is not being archived: {error}"), remedy)
}

pub(super) fn polling(InotifyFailure { problem: cause, remedy }: &InotifyFailure) -> Finding {
    let problem =
        format!("output is looked for only every {} ms, because {cause}", POLL_INTERVAL.as_millis());
    finding(Severity::Warning, "output-polled", problem, *remedy)
}

pub(super) fn backlog_overflowed(limit: usize) -> Finding {
    let problem = format!("over {limit} finished runs waited to be archived, and the oldest were left out");
    let remedy = "read their output while their sandboxes last; it is fetched on demand";
    finding(Severity::Error, "output-backlog-full", problem, remedy)
}

pub(super) fn search_cut_short(container_id: &str) -> Finding {
    let problem = format!(
        "some files of run {container_id} may not be archived: the limits are {MAX_FILES} files, \
         found among {MAX_ENTRIES} names in {MAX_DIRECTORIES} directories"
    );
    finding(Severity::Error, "output-too-many-files", problem, "make the --archive patterns narrower")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_that_are_not_shown_are_counted() {
        let (sender, published) = watch::channel(Vec::new());
        let mut findings = Findings::new(sender);
        for run in 0..MAX_FINDINGS + 3 {
            findings.set(Subject::Search(run.to_string()), Some(search_cut_short("c")));
        }
        assert!(published.borrow()[MAX_FINDINGS].problem.contains("3 more"));
    }
}
