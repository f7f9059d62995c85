//! The selector flags, and how typed prefixes become the exact ids that the API takes.

use std::collections::{BTreeMap, BTreeSet};

use sidelight_proto::v1::{ListRunsRequest, ListRunsResponse, Run, Selector};

use crate::client::Client;
use crate::error::{Error, Exit, Result};
use crate::terminal::table::Table;
use crate::terminal::{self, text, units};

const PAGE_SIZE: u32 = 1_000;
/// A prefix that fits more runs than these pages hold is refused, not expanded in part.
const MAX_PAGES: usize = 20;
/// The most values that the API takes in a selector.
const MAX_VALUES: usize = 1_000;
const MAX_CANDIDATES_SHOWN: usize = 20;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Selecting (the start of a value is enough; repeat a flag to allow several)")]
pub(crate) struct SelectorArgs {
    /// A framework's id or name
    #[arg(long, value_name = "NAME")]
    framework: Vec<String>,
    /// The Mesos role that the resources were allocated to
    #[arg(long)]
    role: Vec<String>,
    /// An app, such as a Marathon app or a job, as `sidelight usage -g app` lists them
    #[arg(long)]
    app: Vec<String>,
    /// An executor id
    #[arg(long, value_name = "ID")]
    executor: Vec<String>,
    /// A task id
    #[arg(long, value_name = "ID")]
    pub(crate) task: Vec<String>,
    /// A container id
    #[arg(long, value_name = "ID")]
    run: Vec<String>,
    /// An agent's id or host name
    // SIDELIGHT_AGENT is the sidecar's agent URL, which must not narrow queries made on its host.
    #[arg(long, value_name = "HOST", env = "SIDELIGHT_SELECT_AGENT")]
    agent: Vec<String>,
    /// A task's label, as KEY=VALUE or KEY
    #[arg(long)]
    label: Vec<String>,
    /// Match whole values only, as scripts should
    #[arg(long)]
    pub(crate) exact: bool,
}

impl SelectorArgs {
    pub(crate) fn unresolved(&self) -> Selector {
        Selector {
            framework: self.framework.clone(),
            role: self.role.clone(),
            app: self.app.clone(),
            executor: self.executor.clone(),
            task: self.task.clone(),
            run: self.run.clone(),
            agent: self.agent.clone(),
            label: self.label.clone(),
        }
    }

    /// The selector with each prefix replaced by all that it fits. A value that matches exactly
    /// stays, and so does one that matches nothing, as it may name a task that is yet to start.
    pub(crate) async fn resolve(&self, client: &Client) -> Result<Selector> {
        let mut unresolved = self.unresolved();
        if self.exact {
            return Ok(unresolved);
        }
        let mut resolved = Selector { label: unresolved.label.clone(), ..Default::default() };
        for field in Field::ALL {
            let mut values = BTreeSet::new();
            for value in std::mem::take(field.in_selector(&mut unresolved)) {
                values.extend(expand(client, &resolved, field, value).await?);
            }
            field.in_selector(&mut resolved).extend(values);
        }
        Ok(resolved)
    }
}

#[derive(Clone, Copy)]
enum Field {
    Framework,
    Role,
    Agent,
    App,
    Executor,
    Task,
    Run,
}

impl Field {
    /// The widest comes first, so that each narrows the search for the next.
    const ALL: [Self; 7] =
        [Self::Framework, Self::Role, Self::Agent, Self::App, Self::Executor, Self::Task, Self::Run];

    fn name(self) -> &'static str {
        ["framework", "role", "agent", "app", "executor", "task", "run"][self as usize]
    }

    fn in_selector(self, selector: &mut Selector) -> &mut Vec<String> {
        match self {
            Self::Framework => &mut selector.framework,
            Self::Role => &mut selector.role,
            Self::Agent => &mut selector.agent,
            Self::App => &mut selector.app,
            Self::Executor => &mut selector.executor,
            Self::Task => &mut selector.task,
            Self::Run => &mut selector.run,
        }
    }

    /// The values by which this field can select the run.
    fn values(self, run: &Run) -> Vec<&String> {
        match self {
            Self::Framework => vec![&run.framework_id, &run.framework_name],
            Self::Role => vec![&run.role],
            Self::Agent => vec![&run.agent_id, &run.hostname],
            Self::App => run.tasks.iter().map(|task| &task.app).collect(),
            Self::Executor => vec![&run.executor_id],
            Self::Task => run.tasks.iter().map(|task| &task.task_id).collect(),
            Self::Run => vec![&run.container_id],
        }
    }
}

async fn list(client: &Client, request: ListRunsRequest) -> Result<ListRunsResponse> {
    client.call(client.usage().list_runs(request)).await
}

async fn expand(client: &Client, within: &Selector, field: Field, value: String) -> Result<BTreeSet<String>> {
    let name = field.name();
    if value.is_empty() {
        // It is most often an unset shell variable, which as a prefix would select everything.
        return Err(Error::bad_request(format!("the {name} is empty; give an id or the start of one")));
    }
    let mut selector = within.clone();
    field.in_selector(&mut selector).push(value.clone());
    let mut request = ListRunsRequest { selector: Some(selector), page_size: 1, ..Default::default() };
    if !list(client, request.clone()).await?.runs.is_empty() {
        return Ok([value].into());
    }

    (request.match_prefixes, request.page_size) = (true, PAGE_SIZE);
    let mut within = within.clone();
    let mut found = BTreeSet::new();
    for _ in 0..MAX_PAGES {
        let mut page = list(client, request.clone()).await?;
        // The server took the fields that are settled as prefixes too.
        for other in Field::ALL {
            let wanted = other.in_selector(&mut within);
            page.runs
                .retain(|run| wanted.is_empty() || other.values(run).iter().any(|id| wanted.contains(id)));
        }
        found.extend(
            page.runs.iter().flat_map(|run| field.values(run)).filter(|id| id.starts_with(&value)).cloned(),
        );
        if found.len() > MAX_VALUES {
            break;
        }
        if page.next_page_token.is_empty() {
            // A task of exactly that name may have started since the first question.
            if found.is_empty() || found.contains(&value) {
                return Ok([value].into());
            }
            if let (1, Some(only)) = (found.len(), found.first()) {
                terminal::note(format!("taking {name} {value:?} to mean {only:?}"));
            }
            return Ok(found);
        }
        request.page_token = page.next_page_token;
    }
    Err(Error::new(
        Exit::Ambiguous,
        format!("{name} {value:?} is the start of too many runs; type more of it"),
    ))
}

/// Fails with the candidates unless the selector comes down to one task, executor or run, or to
/// nothing yet.
pub(crate) async fn require_one(client: &Client, selector: &Selector, advice: &str) -> Result {
    let request =
        ListRunsRequest { selector: Some(selector.clone()), page_size: PAGE_SIZE, ..Default::default() };
    let page = list(client, request).await?;
    let (kind, found) = candidates(selector, &page.runs);
    if found.len() <= 1 {
        return Ok(());
    }
    let mut table = Table::new([&kind.name().to_uppercase(), "FRAMEWORK", "FRAMEWORK ID", "STARTED"]);
    for ((_, id), run) in found.iter().take(MAX_CANDIDATES_SHOWN) {
        let cells = [id, &run.framework_name, &run.framework_id, &units::timestamp(run.started_at)];
        table.row(cells.map(Into::into));
    }
    let mut listing = anstream::adapter::strip_str(&table.render(None)).to_string();
    if found.len() > MAX_CANDIDATES_SHOWN || !page.next_page_token.is_empty() {
        listing.push_str("and more\n");
    }
    let message = format!("several {}s match:\n{}{advice}", kind.name(), text::indent(&listing));
    Err(Error::new(Exit::Ambiguous, message))
}

/// The newest run of each distinct thing that the selector names, by framework id and its own id.
fn candidates<'a>(
    selector: &Selector,
    runs: &'a [Run],
) -> (Field, BTreeMap<(&'a String, &'a String), &'a Run>) {
    let mut selector = selector.clone();
    let named = [Field::Run, Field::Task, Field::Executor]
        .into_iter()
        .find(|field| !field.in_selector(&mut selector).is_empty());
    let kind = named.unwrap_or(Field::Task);
    let wanted = kind.in_selector(&mut selector);
    let mut found = BTreeMap::new();
    for run in runs {
        for id in kind.values(run).into_iter().filter(|id| wanted.is_empty() || wanted.contains(id)) {
            found.entry((&run.framework_id, id)).or_insert(run);
        }
    }
    (kind, found)
}
