//! The labels that an operator adds to failures, so that alerts reach the right team.

use sidelight_proto::ingest::v1::{RunRecord, TaskRecord};

const MAX_LABELS: usize = 16;

/// Each one's name in the metric, with the key of the task's label. The role has none.
#[derive(Clone, Default)]
pub(crate) struct RoutingLabels(Vec<(&'static str, Option<String>)>);

impl RoutingLabels {
    /// Each word is `role` or `label:KEY`.
    pub(crate) fn parse(words: &[String]) -> Result<Self, String> {
        if words.len() > MAX_LABELS {
            return Err(format!("--metrics-label is given {} times; give at most {MAX_LABELS}", words.len()));
        }
        let mut labels: Vec<(&'static str, _)> = Vec::new();
        for word in words {
            let (name, key) = match word.strip_prefix("label:") {
                Some(key) if !key.is_empty() => (
                    format!("label_{}", key.replace(|c: char| !c.is_ascii_alphanumeric(), "_")),
                    Some(key.into()),
                ),
                None if word == "role" => (word.clone(), None),
                _ => return Err(format!("--metrics-label is {word:?}; give role or label:KEY")),
            };
            if labels.iter().any(|(known, _)| *known == name) {
                return Err(format!("two of --metrics-label would both be called {name}; leave one out"));
            }
            // They are few, and are read once.
            labels.push((name.leak(), key));
        }
        Ok(Self(labels))
    }

    pub(super) fn of<'a>(
        &'a self,
        run: &'a RunRecord,
        task: Option<&'a TaskRecord>,
    ) -> impl Iterator<Item = (&'static str, String)> + 'a {
        self.0.iter().map(move |(name, key)| {
            let value = key.as_ref().map_or(Some(&*run.role), |key| task?.label(key));
            (*name, value.unwrap_or_default().to_owned())
        })
    }
}
