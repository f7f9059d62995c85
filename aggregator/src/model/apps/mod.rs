//! Which app a task belongs to. The aggregator decides, so the answer is the same for every release of the sidecar.

pub(crate) mod names;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;

use regex::Regex;
use sidelight_proto::ingest::v1::{RunRecord, TaskRecord};
use sidelight_proto::text::shorten;
use toml::{Spanned, Value};

use super::checks::MAX_ID_BYTES;
use super::error::Error;
use super::settings_file::{self, Mistake, Table};

const MAX_RULES: usize = 1000;
/// What is left of a name can say nothing of the job, as with Spark's `Task 0`.
const BLAND_NAMES: [&str; 4] = ["", "task", "worker", "executor"];

/// The operator's rules. The first that fits a task names its app.
#[derive(Default)]
pub(crate) struct AppRules(Vec<Rule>);

struct Rule {
    /// A framework's name or id.
    framework: Option<String>,
    subject: Subject,
    pattern: Regex,
    /// With `$1` and the like for the pattern's groups.
    name: String,
}

enum Subject {
    Name,
    Id,
    Label(String),
}

impl AppRules {
    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        settings_file::load(path, Self::parse)
    }

    fn parse(text: &str) -> Result<Self, Mistake> {
        let file: BTreeMap<Spanned<String>, Vec<Spanned<Table>>> =
            settings_file::from_toml(text, r"pattern = '^(.+)-\d+$' under [[app]]")?;
        let mut tables = Vec::new();
        for (name, of_name) in file {
            if !name.get_ref().eq_ignore_ascii_case("app") {
                return Err((
                    name.span(),
                    format!("{:?} is not a table; begin each rule with [[app]]", name.get_ref()),
                ));
            }
            tables.extend(of_name);
        }
        if !(1..=MAX_RULES).contains(&tables.len()) {
            return Err((
                0..0,
                format!("it has {} rules; give 1 to {MAX_RULES}, each under [[app]]", tables.len()),
            ));
        }
        tables.sort_by_key(|table| table.span().start);
        tables.into_iter().map(Rule::parse).collect::<Result<_, _>>().map(Self)
    }

    /// Gives its app to each task whose name is known.
    pub(crate) fn apply(&self, record: &mut RunRecord) {
        let mut tasks = std::mem::take(&mut record.tasks);
        for task in tasks.iter_mut().filter(|task| !task.name.is_empty()) {
            let by_rule = self.0.iter().find_map(|rule| rule.app_of(task, record));
            if let Some(app) = by_rule.or_else(|| lasting_name(task, record)) {
                task.app = shorten(&app, MAX_ID_BYTES).into_owned();
            }
        }
        record.tasks = tasks;
    }
}

/// Nothing if the sidecar's name for the app stands, as it does for Marathon and Chronos.
fn lasting_name(task: &TaskRecord, run: &RunRecord) -> Option<String> {
    if let Some(job) = names::metronome_job(&task.task_id) {
        return Some(job);
    }
    (task.app == task.name).then_some(())?;
    let stem = names::without_ids(names::without_counter(&task.name, &task.task_id));
    (stem != task.name).then_some(())?;
    if !BLAND_NAMES.iter().any(|bland| stem.eq_ignore_ascii_case(bland)) {
        return Some(stem);
    }
    let topology = names::storm_topology(&run.executor_id).filter(|_| run.executor_id != task.task_id);
    let names = [topology.unwrap_or_default().to_owned(), names::without_ids(&run.framework_name), stem];
    names.into_iter().find(|name| !name.is_empty())
}

impl Rule {
    fn parse(table: Spanned<Table>) -> Result<Self, Mistake> {
        const KEYS: [&str; 5] = ["framework", "label", "pattern", "id_pattern", "name"];
        let whole = table.span();
        let [framework, label, pattern, id_pattern, name] = settings_file::values(table.into_inner(), KEYS)?;
        let text = |key, value: &Option<Spanned<Value>>| {
            value.as_ref().map(|it| settings_file::text(key, it)).transpose()
        };
        let (subject, key, given) = match (text("label", &label)?, pattern, id_pattern) {
            (Some(label), pattern, None) => (Subject::Label(label), "pattern", pattern),
            (None, pattern @ Some(_), None) => (Subject::Name, "pattern", pattern),
            (None, None, pattern @ Some(_)) => (Subject::Id, "id_pattern", pattern),
            (None, None, None) => {
                return Err((whole, "this rule needs a label, a pattern or an id_pattern".into()));
            }
            (.., Some(extra)) => {
                return Err((extra.span(), "id_pattern: a rule with it can have no label or pattern".into()));
            }
        };
        let pattern = Regex::new(text(key, &given)?.as_deref().unwrap_or("(?s).+")).map_err(|error| {
            let reason = error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
            (
                given.map_or(whole.clone(), |it| it.span()),
                format!("{key}: it is not a regular expression: {reason}"),
            )
        })?;
        let usual = if pattern.captures_len() > 1 { "$1" } else { "$0" };
        let template = text("name", &name)?.unwrap_or(usual.into());
        if let Some(group) = unknown_group(&template, &pattern) {
            let problem = format!(
                "name: the pattern has no group {group:?}; write ${{1}} before a letter, and $$ for a dollar"
            );
            return Err((name.map_or(whole, |it| it.span()), problem));
        }
        Ok(Self { framework: text("framework", &framework)?, subject, pattern, name: template })
    }

    fn app_of(&self, task: &TaskRecord, run: &RunRecord) -> Option<String> {
        if self.framework.as_ref().is_some_and(|it| *it != run.framework_name && *it != run.framework_id) {
            return None;
        }
        let subject = match &self.subject {
            Subject::Name => &task.name,
            Subject::Id => &task.task_id,
            Subject::Label(key) => task.label(key)?,
        };
        let mut app = String::new();
        self.pattern.captures(subject)?.expand(&self.name, &mut app);
        (!app.is_empty()).then_some(app)
    }
}

/// `regex` would put nothing in the place of such a group.
fn unknown_group(template: &str, pattern: &Regex) -> Option<String> {
    let is_known = |group: &str| match group.parse::<usize>() {
        Ok(number) => number < pattern.captures_len(),
        Err(_) => pattern.capture_names().any(|name| name == Some(group)),
    };
    let template = template.replace("$$", "");
    let groups = template.split('$').skip(1).map(|rest| rest.trim_start_matches('{'));
    let mut groups =
        groups.filter_map(|rest| rest.split(|it: char| !it.is_ascii_alphanumeric() && it != '_').next());
    groups.find(|group| !is_known(group)).map(str::to_owned)
}
