//! `sidelight doctor`: why figures are missing or doubtful, and what to do.

use sidelight_proto::v1::{DiagnoseRequest, DiagnoseResponse, Finding, Severity};

use super::describe;
use crate::client::{DEFAULT_SERVER, ServerArgs};
use crate::daemon::mesos::AgentArgs;
use crate::daemon::sidecar::HostArgs;
use crate::error::{Error, Exit, Result};
use crate::terminal::text::{self, count, escape, name_or};
use crate::terminal::{self, ACCENT, BOLD, DIM, ERROR, SUCCESS, WARNING, paint};

/// Hosts that are named above a finding that many share.
const MAX_HOSTS_SHOWN: usize = 5;

/// Explain empty or doubtful figures, with the remedy
#[derive(clap::Args)]
#[command(after_help = "\
Exits with 7 if it finds an error, which means that figures or output are missing.

Examples:
  sidelight doctor                          the whole cluster, as the aggregator sees it
  sidelight doctor --host node17            only what concerns one agent
  sidelight doctor --agent 127.0.0.1:5051   this host, as a sidecar would see it")]
pub(crate) struct Args {
    /// Check this host and its Mesos agent instead, with no aggregator; run it as the sidecar's user
    #[arg(long, value_name = "URL", conflicts_with = "host")]
    agent: Option<String>,
    /// With --agent: the sidecar's state directory, which lists the requests that must not be sent
    #[arg(long, value_name = "DIR", default_value = "/var/lib/sidelight-sidecar")]
    state_dir: std::path::PathBuf,
    /// Only findings about this agent, by host name or id
    #[arg(long)]
    host: Vec<String>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    directories: HostArgs,
    #[command(flatten)]
    agent_credentials: AgentArgs,
}

pub(crate) async fn run(args: Args) -> Result {
    let answer = if let Some(agent) = &args.agent {
        // A diagnosis uses no aggregator.
        let mut config = sidelight_sidecar::Config::new(agent, DEFAULT_SERVER, &args.state_dir);
        args.directories.apply(&mut config);
        config.agent_credentials = args.agent_credentials.credentials();
        DiagnoseResponse { findings: sidelight_sidecar::diagnose(config).await, ..Default::default() }
    } else {
        let client = args.server.client()?;
        client.call(client.usage().diagnose(DiagnoseRequest { agent: args.host })).await?
    };
    if args.json {
        terminal::print_json(&answer)?;
    } else {
        terminal::print(&render(&answer, terminal::width()))?;
    }
    let unhealthy = answer.findings.iter().any(|finding| finding.severity() == Severity::Error);
    if unhealthy { Err(Error::silent(Exit::Unhealthy)) } else { Ok(()) }
}

fn render(answer: &DiagnoseResponse, width: Option<usize>) -> String {
    // One misconfiguration is usually on every agent, and is told once.
    let mut groups: Vec<Vec<&Finding>> = Vec::new();
    for finding in &answer.findings {
        let same = |other: &Finding| {
            (other.severity, &other.problem, &other.remedy)
                == (finding.severity, &finding.problem, &finding.remedy)
        };
        match groups.iter_mut().find(|group| same(group[0])) {
            Some(group) => group.push(finding),
            None => groups.push(vec![finding]),
        }
    }
    let mut report: String = groups.iter().map(|group| render_group(group, width) + "\n").collect();
    if answer.findings_left_out > 0 {
        report += &format!(
            "{} left out. Narrow them with --host.\n",
            count(answer.findings_left_out, "more finding")
        );
    }
    if answer.findings.iter().all(|finding| finding.severity() == Severity::Info) {
        report += &(paint(SUCCESS, "No problems found.") + "\n");
    }
    if answer.coverage.is_some() {
        report += &(paint(DIM, format!("Coverage: {}.", describe::coverage(answer.coverage).0)) + "\n");
    }
    report
}

fn render_group(group: &[&Finding], width: Option<usize>) -> String {
    let finding = group[0];
    let severity = match finding.severity() {
        Severity::Error => paint(ERROR.bold(), "ERROR"),
        Severity::Warning => paint(WARNING.bold(), "WARNING"),
        Severity::Info | Severity::Unspecified => paint(ACCENT.bold(), "INFO"),
    };
    let hosts: Vec<_> = group
        .iter()
        .map(|finding| name_or(&finding.hostname, &finding.agent_id))
        .filter(|host| !host.is_empty())
        .collect();
    let location = match hosts.len() {
        0 => String::new(),
        1..=MAX_HOSTS_SHOWN => format!(" on {}", hosts.join(", ")),
        all => format!(" on {} and {} more", hosts[..MAX_HOSTS_SHOWN].join(", "), all - MAX_HOSTS_SHOWN),
    };
    let mut report = format!("{severity} {}{}\n", paint(BOLD, escape(&finding.code)), escape(&location));
    report += &text::paragraph(&finding.problem, width);
    if !finding.remedy.is_empty() {
        report += &text::paragraph(&format!("Remedy: {}", finding.remedy), width);
    }
    report
}
