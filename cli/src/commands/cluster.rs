//! `sidelight cluster`: capacity, allocation and real use.

use sidelight_proto::v1::{Agent, Capacity, Framework, GetClusterRequest, GetClusterResponse, Master};

use super::describe;
use super::usage::PAGE_SIZE;
use crate::client::ServerArgs;
use crate::error::Result;
use crate::terminal::table::{Cell, Table};
use crate::terminal::text::{escape, name_or};
use crate::terminal::units::{self, bytes, decimal};
use crate::terminal::{self, DIM, WARNING, paint};

/// Show the cluster's capacity, allocation and real use, in total and for each agent
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sidelight cluster            totals, agents and frameworks
  sidelight cluster --summary  only the totals
  sidelight cluster --json     every figure, for a script")]
pub(crate) struct Args {
    /// Leave out the agents and frameworks
    #[arg(long)]
    summary: bool,
    /// Add each agent's id, Mesos version, disk and GPUs
    #[arg(long)]
    wide: bool,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
}

pub(crate) async fn run(args: Args) -> Result {
    let client = args.server.client()?;
    let page_size = if args.summary { 1 } else { PAGE_SIZE };
    let request = |page_token| GetClusterRequest { page_size, page_token };
    let mut answer = client.call(client.usage().get_cluster(request(String::new()))).await?;
    if args.summary {
        (answer.agents, answer.frameworks, answer.next_page_token) = Default::default();
    }
    while !answer.next_page_token.is_empty() {
        let page = client.call(client.usage().get_cluster(request(answer.next_page_token))).await?;
        answer.agents.extend(page.agents);
        answer.next_page_token = page.next_page_token;
    }
    if args.json {
        return terminal::print_json(&answer);
    }
    let width = terminal::width().filter(|_| !args.wide);
    let mut sections = vec![totals(&answer).render(width)];
    if answer.coverage.is_some_and(|it| (1..it.agents_expected).contains(&it.agents_reporting)) {
        sections[0] += &(paint(DIM, "USED and its % are of the agents that are measured.") + "\n");
    }
    if !answer.agents.is_empty() {
        sections.push(agents(&answer.agents, args.wide).render(width));
    }
    if !answer.frameworks.is_empty() {
        sections.push(frameworks(&answer.frameworks).render(width));
        if answer.frameworks_left_out > 0 {
            sections.push(format!(
                "The {} frameworks with the fewest tasks are not listed.\n",
                answer.frameworks_left_out
            ));
        }
    }
    sections.push(master(answer.master.as_ref()) + "\n" + &describe::coverage_line(answer.coverage));
    terminal::print(&sections.join("\n"))
}

fn totals(answer: &GetClusterResponse) -> Table {
    let mut table = Table::new(["RESOURCE", "CAPACITY", "ALLOCATED", "%", "USED", "%", "UNALLOCATED"]);
    let mut row = |name: &str, of: Option<Capacity>, format: fn(Option<f64>) -> String| {
        let of = of.unwrap_or_default();
        let share =
            |part: Option<f64>| units::percent(part.zip(of.capacity).map(|(part, all)| 100.0 * part / all));
        let figures = [
            format(of.capacity),
            format(of.allocated),
            share(of.allocated),
            format(of.used),
            of.percent_of_capacity.map_or_else(|| share(of.used), |share| units::percent(Some(share))),
            format(of.unallocated),
        ];
        table.row([name.into()].into_iter().chain(figures.map(Cell::number)));
    };
    row("CPU cores", answer.cpu, decimal);
    row("Memory", answer.memory, bytes);
    row("Disk", answer.disk, bytes);
    if answer.gpus.and_then(|gpus| gpus.capacity).is_some_and(|gpus| gpus > 0.0) {
        row("GPUs", answer.gpus, units::number);
    }
    table
}

fn agents(agents: &[Agent], wide: bool) -> Table {
    let titles =
        ["AGENT", "RUNS", "CPU", "ALLOC", "CAPACITY", "MEMORY", "ALLOC", "CAPACITY", "STATE", "ATTRIBUTES"];
    let more = ["DISK", "ALLOC", "CAPACITY", "GPUS", "ALLOC", "MESOS", "ID"];
    let mut table = Table::new(titles.iter().chain(more.iter().filter(|_| wide))).optional([9, 1]);
    let figures = |of: Option<Capacity>, format: fn(Option<f64>) -> String| {
        let of = of.unwrap_or_default();
        [of.used, of.allocated, of.capacity].map(format).map(Cell::number)
    };
    for agent in agents {
        let runs = if agent.reporting { agent.containers.to_string() } else { units::UNKNOWN.to_owned() };
        let state = match (agent.active, agent.reporting) {
            _ if !agent.replaced_by.is_empty() => "replaced by a new id",
            (Some(false), true) => "inactive",
            (Some(false), false) => "inactive, not reporting",
            (_, false) => "not reporting",
            (_, true) => "",
        };
        let attributes: Vec<_> =
            agent.attributes.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let gpus = agent.gpus.unwrap_or_default();
        let mut cells = vec![name_or(&agent.hostname, &agent.agent_id).into(), Cell::number(runs)];
        cells.extend(figures(agent.cpu, decimal));
        cells.extend(figures(agent.memory, bytes));
        cells.extend([Cell::from(state).styled(WARNING), attributes.join(" ").into()]);
        cells.extend(figures(agent.disk, bytes));
        cells.extend([gpus.capacity, gpus.allocated].map(units::number).map(Cell::number));
        cells.extend([&agent.mesos_version, &agent.agent_id].map(Cell::from));
        table.row(cells);
    }
    table
}

fn frameworks(frameworks: &[Framework]) -> Table {
    let mut table = Table::new(["FRAMEWORK", "TASKS", "CPU", "ALLOC", "MEMORY", "ALLOC", "STATE", "ROLES"]);
    for framework in frameworks {
        let (cpu, memory) = (framework.cpu.unwrap_or_default(), framework.memory.unwrap_or_default());
        let figures = [
            framework.tasks.to_string(),
            decimal(cpu.used),
            decimal(cpu.allocated),
            bytes(memory.used),
            bytes(memory.allocated),
        ];
        let state = Cell::from(if framework.active { "" } else { "inactive" }).styled(WARNING);
        let name = name_or(&framework.name, &framework.framework_id).into();
        table.row(
            [name]
                .into_iter()
                .chain(figures.map(Cell::number))
                .chain([state, framework.roles.join(" ").into()]),
        );
    }
    table
}

fn master(master: Option<&Master>) -> String {
    let (style, text) = match master {
        None => (DIM, "The aggregator has no --master, so it knows only the agents that report.".to_owned()),
        Some(master) if master.connected && master.cluster_name.is_empty() => {
            (DIM, format!("Master: {}.", master.leader))
        }
        Some(master) if master.connected => {
            (DIM, format!("Master: {}, of cluster {}.", master.leader, master.cluster_name))
        }
        Some(Master { last_heard_at: None, .. }) => {
            (WARNING, "No master has answered yet. `sidelight doctor` says why.".to_owned())
        }
        Some(master) => {
            let last_heard = units::timestamp(master.last_heard_at);
            (WARNING, format!("The master is away. Capacities and allocations are as of {last_heard}."))
        }
    };
    paint(style, escape(&text))
}
