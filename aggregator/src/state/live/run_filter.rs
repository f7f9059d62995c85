//! A Bloom filter of the names that an agent's runs can be selected by.
//!
//! A question about one app or task tests each agent's filter, and visits the runs of only the few that pass.

use sidelight_proto::ingest::run_key;

use crate::model::{Run, Selection};

/// With 30 runs, about one agent in a hundred passes for a name that it lacks.
const WORDS: usize = 32;

pub(crate) struct RunFilter([u64; WORDS]);

/// For each field that a selection sets, the hashes of its values.
#[derive(Default)]
pub(crate) struct Wanted(Vec<Vec<u64>>);

impl Wanted {
    /// An agent's own id and name are tested apart, so `agent` counts only for runs that have another id.
    pub(crate) fn of(selection: &Selection, is_agent_selected: bool) -> Self {
        let it = &selection.selector;
        let agent = (!is_agent_selected).then_some(&it.agent);
        let fields = [&it.framework, &it.app, &it.executor, &it.task, &it.run].into_iter().chain(agent);
        let hashes = |values: &Vec<String>| values.iter().map(|value| run_key(value)).collect();
        Self(fields.filter(|values| !values.is_empty()).map(hashes).collect())
    }
}

impl RunFilter {
    pub(super) fn of<'a>(runs: impl Iterator<Item = &'a Run>) -> Self {
        let mut words = [0; WORDS];
        for Run { record, .. } in runs {
            let of_run = [
                &record.framework_id,
                &record.framework_name,
                &record.executor_id,
                &record.container_id,
                &record.parent_container_id,
                &record.agent_id,
            ];
            for name in of_run.into_iter().chain(record.tasks.iter().flat_map(|it| [&it.task_id, &it.app])) {
                let (word, bits) = place(run_key(name));
                words[word] |= bits;
            }
        }
        Self(words)
    }

    pub(crate) fn may_have(&self, wanted: &Wanted) -> bool {
        let has = |(word, bits): (usize, u64)| self.0[word] & bits == bits;
        wanted.0.iter().all(|hashes| hashes.iter().copied().map(place).any(has))
    }
}

/// Three bits of one word.
fn place(hash: u64) -> (usize, u64) {
    (hash as usize % WORDS, [8, 16, 24].into_iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63)))
}
