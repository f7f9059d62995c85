//! `--group-by`, and the columns that name a group.

use std::collections::BTreeSet;

use clap::ValueEnum;
use sidelight_proto::v1::Key;

use super::describe;
use crate::terminal::{csv, text::name_or, units};

#[derive(Clone, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Grouping {
    Framework,
    FrameworkName,
    Role,
    App,
    Executor,
    Task,
    Run,
    Agent,
    #[value(skip)]
    Label(String),
    /// One group of everything.
    #[value(skip)]
    None,
}

pub(crate) fn parse_grouping(text: &str) -> Result<Grouping, String> {
    let text = text.trim();
    match text.strip_prefix("label:") {
        Some(key) if !key.is_empty() => Ok(Grouping::Label(key.to_owned())),
        _ if text.eq_ignore_ascii_case("none") => Ok(Grouping::None),
        _ => Grouping::from_str(&text.replace('-', "_"), true).map_err(|_| {
            format!("choose from {}, label:KEY and none", api_names(Grouping::value_variants()).join(", "))
        }),
    }
}

impl Grouping {
    /// Its name in the API.
    pub(crate) fn api_name(&self) -> Option<String> {
        match self {
            Self::Label(key) => Some(format!("label:{key}")),
            _ => Some(self.to_possible_value()?.get_name().to_owned()),
        }
    }

    pub(crate) fn title(&self) -> String {
        match self {
            Self::Label(key) => key.clone(),
            Self::FrameworkName => "FRAMEWORK".to_owned(),
            _ => self.api_name().unwrap_or_default().to_uppercase(),
        }
    }

    /// The exact id or value that this grouping gave the key.
    pub(crate) fn id<'a>(&self, key: &'a Key) -> &'a str {
        match self {
            Self::Framework => &key.framework_id,
            Self::FrameworkName => &key.framework_name,
            Self::Role => &key.role,
            Self::App => &key.app,
            Self::Executor => &key.executor_id,
            Self::Task => &key.task_id,
            Self::Run => &key.container_id,
            Self::Agent => &key.agent_id,
            Self::Label(label) => key.labels.get(label).map_or("", String::as_str),
            Self::None => "",
        }
    }

    /// What people call that part of the key.
    pub(crate) fn format(&self, key: &Key, names: &Names) -> String {
        let id = self.id(key);
        match self {
            Self::None => "all".to_owned(),
            Self::Task if id.is_empty() && !key.executor_id.is_empty() => {
                format!("(executor {})", key.executor_id)
            }
            _ if id.is_empty() => units::UNKNOWN.to_owned(),
            Self::Framework => name_or(names.framework, id).to_owned(),
            Self::Agent => name_or(names.agent, id).to_owned(),
            Self::Run => describe::short_id(id).to_owned(),
            _ => id.to_owned(),
        }
    }
}

/// The names for a key's ids. Each is empty when it is not known.
pub(crate) struct Names<'a> {
    pub(crate) framework: &'a str,
    pub(crate) agent: &'a str,
}

pub(crate) fn api_names(groupings: &[Grouping]) -> Vec<String> {
    groupings.iter().filter_map(Grouping::api_name).collect()
}

/// The groupings, led by the framework where the ids are unique only within one.
pub(crate) fn columns(groupings: &[Grouping]) -> Vec<Grouping> {
    let has = |wanted: [Grouping; 2]| wanted.iter().any(|grouping| groupings.contains(grouping));
    let implied =
        has([Grouping::Task, Grouping::Executor]) && !has([Grouping::Framework, Grouping::FrameworkName]);
    implied.then_some(Grouping::Framework).into_iter().chain(groupings.iter().cloned()).collect()
}

/// The first columns of a CSV file: the key's ids, and the name for people.
pub(crate) fn csv_header(groupings: &[Grouping]) -> Vec<String> {
    [api_names(&columns(groupings)), vec!["name".to_owned()]].concat()
}

pub(crate) fn csv_fields(groupings: &[Grouping], key: Option<&Key>, name: &str) -> Vec<String> {
    let (key, columns) = (key.cloned().unwrap_or_default(), columns(groupings));
    let ids =
        columns.iter().filter(|grouping| **grouping != Grouping::None).map(|grouping| grouping.id(&key));
    ids.chain([name]).map(csv::text).collect()
}

/// The names that occur more than once.
pub(crate) fn duplicates<T: Ord>(names: &[T]) -> BTreeSet<&T> {
    let mut seen = BTreeSet::new();
    names.iter().filter(|&name| !seen.insert(name)).collect()
}
