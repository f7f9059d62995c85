//! `sidelight advise`: sizes, instance counts and an agent count, each with its reason.

use std::time::Duration;

use sidelight_proto::v1::{AdviseRequest, AdviseResponse, Resize};

use super::describe;
use crate::error::Result;
use crate::parsers::{parse_headroom, parse_nonzero_duration, parse_size, seconds};
use crate::terminal::text::{self, escape, name_or};
use crate::terminal::{self, BOLD, DIM, SUCCESS, WARNING, paint, paint_lines, units};

/// Recommend sizes, instance counts and the number of agents
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sidelight advise                          every app, and the number of agents
  sidelight advise --app /web --target 60   for instances that are 60% busy
  sidelight advise --lookback 2d --json     by the last two days, for a script")]
pub(crate) struct Args {
    /// The percent of their allocation that instances and agents should use [default: 70]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    target: Option<f64>,
    /// How much history to go by [default: 7d]
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration)]
    lookback: Option<Duration>,
    /// How far ahead to plan [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration)]
    horizon: Option<Duration>,
    /// The percent to add to the measured need [default: the aggregator's, usually 15]
    #[arg(long, value_name = "PERCENT", value_parser = parse_headroom)]
    headroom: Option<f64>,
    /// Recommend no fewer cpus than this [default: the aggregator's]
    #[arg(long, value_name = "CPUS")]
    min_cpus: Option<f64>,
    /// Recommend no less memory than this, such as 128MiB [default: the aggregator's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    min_memory: Option<u64>,
    /// Agents to add to the count, to stand in for failed ones [default: the aggregator's]
    #[arg(long, value_name = "COUNT")]
    spare_agents: Option<u32>,
    #[command(flatten)]
    query: super::query::QueryArgs,
}

fn parse_percent(text: &str) -> std::result::Result<f64, &'static str> {
    // 0.7 is a fraction that was meant as 70%.
    let percent = text.trim().trim_end_matches('%').parse().ok();
    percent
        .filter(|percent| (1.0..=100.0).contains(percent))
        .ok_or("write a percent from 1 to 100, such as 70")
}

pub(crate) async fn run(args: Args) -> Result {
    let (client, selector) = args.query.connect().await?;
    let request = AdviseRequest {
        selector: Some(selector),
        target_utilization_percent: args.target,
        lookback_seconds: seconds(args.lookback),
        horizon_seconds: seconds(args.horizon),
        headroom_percent: args.headroom,
        min_cpus: args.min_cpus,
        min_memory_bytes: args.min_memory.map(|bytes| bytes as f64),
        spare_agents: args.spare_agents,
    };
    let answer = client.call(client.planning().advise(request)).await?;
    args.query.print(&answer, || render(&answer, terminal::width()))
}

fn render(answer: &AdviseResponse, width: Option<usize>) -> String {
    let width = width.map(|width| width.saturating_sub(2));
    let item = |headline: String, reason: &str| {
        format!("{headline}\n{}", paint_lines(DIM, text::paragraph(reason, width).lines()))
    };
    let app = |app: &str, framework: &str| format!("{} ({})", escape(app), escape(framework));

    let mut sizes = String::new();
    for size in &answer.sizes {
        let name = app(&size.app, name_or(&size.framework_name, &size.framework_id));
        if let Some(cpu) = &size.cpu {
            sizes += &item(format!("{name} CPU: {}", resize(cpu, cores)), &cpu.reason);
        }
        if let Some(memory) = &size.memory {
            sizes += &item(format!("{name} memory: {}", resize(memory, units::bytes)), &memory.reason);
        }
    }
    let instances = answer.instances.iter().map(|advice| {
        let name = app(&advice.app, name_or(&advice.framework_name, &advice.framework_id));
        item(format!("{name}: {}", change(advice.current, advice.recommended)), &advice.reason)
    });
    let agents =
        answer.agents.iter().map(|advice| item(change(advice.current, advice.recommended), &advice.reason));
    let declined = answer
        .declined
        .iter()
        .map(|declined| item(escape(name_or(&declined.app, "The cluster")), &declined.reason));

    let sections = [
        ("Size of each instance, if their number stays", sizes),
        ("Number of instances, if their size stays", instances.collect()),
        ("Number of agents", agents.collect()),
        ("No advice", declined.collect()),
    ];
    let filled = sections.iter().filter(|(_, body)| !body.is_empty());
    let report: String =
        filled.map(|(title, body)| format!("{}\n{}\n", paint(BOLD, title), text::indent(body))).collect();
    name_or(&report, "No app that matches has run in the lookback.\n").to_owned()
        + &describe::coverage_line(answer.coverage)
}

fn cores(value: Option<f64>) -> String {
    format!("{} cores", units::number(value))
}

fn change<T: PartialEq + std::fmt::Display>(current: T, recommended: T) -> String {
    if current == recommended {
        format!("keep {current}")
    } else {
        format!("{current} → {}", paint(BOLD, recommended))
    }
}

fn resize(resize: &Resize, format: fn(Option<f64>) -> String) -> String {
    let effect = match resize.freed {
        Some(freed) if freed > 0.0 => paint(SUCCESS, format!(", frees {} in all", format(Some(freed)))),
        Some(freed) if freed < 0.0 => paint(WARNING, format!(", needs {} more in all", format(Some(-freed)))),
        _ => String::new(),
    };
    change(format(resize.current), format(resize.recommended)) + &effect
}
