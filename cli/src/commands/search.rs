//! `sidelight search`: grep over all archived output.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use sidelight_proto::time::{Timestamp, from_ms, to_ms};
use sidelight_proto::v1::{
    Match, NotSearched, SearchOutputRequest, SearchOutputResponse, Source, SourceCount,
};

use super::logs::source_name;
use crate::error::{Error, Exit, Result};
use crate::parsers::{parse_nonzero_duration, parse_timestamp, seconds};
use crate::terminal::table::{Cell, Table};
use crate::terminal::text::{escape, output_line};
use crate::terminal::{self, ACCENT, DIM, ERROR, paint, units};

/// The first page is small, so that it comes at once.
const PAGE_SIZES: [u32; 2] = [100, 10_000];
/// Counts over time are added up into at most this many rows.
const MAX_STEPS: i64 = 24;
const BAR_WIDTH: f64 = 40.0;

/// Search all tasks' archived output, newest first
#[derive(clap::Args)]
#[command(after_help = "\
As with grep, the exit code is 0 if a line matches, 1 if none does, and 2 or more for a failure.

Examples:
  sidelight search -i outofmemory --since 12h         which tasks printed it last night
  sidelight search -F 'a[0]' --app /web -C 3          with three lines on each side
  sidelight search -cw ERROR                          how often, by task and over time")]
pub(crate) struct Args {
    /// A regular expression, as for grep -E
    pattern: String,
    /// Ignore letter case
    #[arg(long, short)]
    ignore_case: bool,
    /// Match only whole words
    #[arg(long, short)]
    word_regexp: bool,
    /// Take the pattern as plain text
    #[arg(long, short = 'F')]
    fixed_strings: bool,
    /// Give the lines that do not match
    #[arg(long, short = 'v')]
    invert_match: bool,
    /// Show this many lines before and after each match
    #[arg(long, short = 'C', value_name = "LINES", default_value_t = 0)]
    context: u32,
    /// Count the matches, by task and over time
    #[arg(long, short, conflicts_with_all = ["context", "max_count"])]
    count: bool,
    /// With --count, the length of a step in time
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, requires = "count")]
    step: Option<Duration>,
    /// Name only the tasks that have a match
    #[arg(long, short = 'l', conflicts_with_all = ["count", "context", "max_count"])]
    files_with_matches: bool,
    /// Stop after this many matches
    #[arg(long, short, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    max_count: Option<u32>,
    /// Search this file; repeat it for more [default: stdout and stderr]
    #[arg(long, value_name = "PATH")]
    file: Vec<String>,
    /// The start: 24h, 2026-03-01, RFC 3339 or epoch seconds [default: all that is archived]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    since: Option<Timestamp>,
    /// The end [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp)]
    until: Option<Timestamp>,
    #[command(flatten)]
    query: super::query::QueryArgs,
}

/// What the pages have given so far.
#[derive(Default)]
struct Results {
    matches: u64,
    newest: Option<Match>,
    /// By run and file.
    counts: BTreeMap<(String, String), SourceCount>,
    steps: BTreeMap<i64, f64>,
    left_out: f64,
    named: HashSet<String>,
}

pub(crate) async fn run(args: Args) -> Result {
    match search(&args).await {
        Ok(true) => Ok(()),
        Ok(false) => Err(Error::silent(Exit::Failure)),
        Err(error) if error.exit == Exit::Failure => Err(Error::bad_request(error.message)),
        Err(error) => Err(error),
    }
}

/// Says whether any line matches.
async fn search(args: &Args) -> Result<bool> {
    let (client, selector) = args.query.connect().await?;
    let mut request = SearchOutputRequest {
        selector: Some(selector),
        pattern: args.pattern.clone(),
        ignore_case: args.ignore_case,
        whole_words: args.word_regexp,
        fixed_string: args.fixed_strings,
        invert: args.invert_match,
        file: args.file.clone(),
        since: args.since,
        until: args.until,
        context_lines: args.context,
        count: args.count || args.files_with_matches,
        step_seconds: seconds(args.step),
        time_limit_seconds: Some(0.5),
        ..Default::default()
    };
    terminal::exit_on_closed_pipe();
    let mut results = Results::default();
    loop {
        let left = args.max_count.map_or(u32::MAX, |most| most.saturating_sub(results.matches as u32));
        request.page_size = PAGE_SIZES[usize::from(results.matches > 0)].min(left);
        let page = client.call(client.output().search_output(request.clone())).await;
        show_progress("");
        let page = page?;
        let text = results.add(&page, args);
        if args.query.json {
            terminal::print_json_line(&page)?
        } else {
            terminal::print(&text)?
        }
        page.not_searched.iter().for_each(warn);
        if page.next_page_token.is_empty() || page.matches.len() as u32 >= left {
            break;
        }
        show_progress(&format!("searched back to {}", units::timestamp(page.searched_back_to)));
        request.page_token = page.next_page_token;
    }
    if args.count && !args.query.json && !results.counts.is_empty() {
        terminal::print(&results.render_counts(args.step))?;
    }
    if results.left_out > 0.0 {
        terminal::warn(format!(
            "{} more matches are in tasks that are not listed; select fewer",
            results.left_out
        ));
    }
    let is_found = results.matches > 0 || !results.counts.is_empty();
    match results.newest.and_then(|it| Some((it.source?, it.offset))) {
        _ if args.query.json || !io::stdout().is_terminal() => {}
        Some((Source { container_id, file, .. }, offset)) => {
            terminal::note(format!(
                "to read on from the first match: sidelight logs --run {container_id} --file {file} --offset {offset}"
            ));
        }
        None if !is_found => terminal::note("no line matches"),
        None => {}
    }
    Ok(is_found)
}

/// Replaces the last such line on a terminal.
fn show_progress(text: &str) {
    if io::stderr().is_terminal() {
        let _ = write!(io::stderr(), "\r\x1b[K{text}");
    }
}

fn warn(NotSearched { summary, example, .. }: &NotSearched) {
    let example = example.as_ref().map(|it| format!(" One is the {} of {}.", it.file, source_name(it)));
    terminal::warn(format!("{summary}{}", example.unwrap_or_default()));
}

impl Results {
    /// Gives what is to be printed of a page at once.
    fn add(&mut self, page: &SearchOutputResponse, args: &Args) -> String {
        let mut text = String::new();
        for found in &page.matches {
            if args.context > 0 && self.matches > 0 {
                text += &(paint(DIM, "--") + "\n");
            }
            text += &render_match(found);
            self.matches += 1;
            self.newest.get_or_insert_with(|| found.clone());
        }
        for (more, source) in page.counts.iter().filter_map(|it| Some((it, it.source.as_ref()?))) {
            if args.files_with_matches && self.named.insert(source_name(source).to_owned()) {
                text += &(escape(source_name(source)) + "\n");
            }
            // Later pages are of earlier times.
            let known = self.counts.entry((source.container_id.clone(), source.file.clone()));
            known
                .and_modify(|it| (it.count, it.first_time) = (it.count + more.count, more.first_time))
                .or_insert_with(|| more.clone());
        }
        for step in &page.counts_by_time {
            *self.steps.entry(step.time.map_or(0, to_ms)).or_default() += step.count;
        }
        self.left_out += page.count_left_out;
        text
    }

    fn render_counts(&self, step: Option<Duration>) -> String {
        let mut counts: Vec<_> = self.counts.values().collect();
        counts.sort_by_key(|it| it.first_time.map(to_ms));
        let mut tasks = Table::new(["TASK", "RUN", "FILE", "FIRST", "LAST", "MATCHES"].map(String::from));
        for (count, source) in counts.into_iter().filter_map(|it| Some((it, it.source.as_ref()?))) {
            let [first, last] = [count.first_time, count.last_time].map(units::timestamp);
            let texts = [source_name(source), short_run(source), &source.file, &first, &last];
            tasks.row(
                texts
                    .map(|text| Cell::from(text.to_owned()))
                    .into_iter()
                    .chain([Cell::number(count.count.to_string())]),
            );
        }

        let length_ms = self
            .steps
            .keys()
            .next_back()
            .zip(self.steps.keys().next())
            .map_or(0, |(last, first)| last - first);
        let round = [1, 5, 15, 60, 360]
            .map(|minutes| minutes * 60_000)
            .into_iter()
            .find(|ms| length_ms / ms < MAX_STEPS);
        let step_ms = if step.is_some() { 1 } else { round.unwrap_or(86_400_000) };
        let mut steps = BTreeMap::<i64, f64>::new();
        self.steps.iter().for_each(|(ms, count)| *steps.entry(ms - ms % step_ms).or_default() += count);
        let most = steps.values().copied().fold(1.0, f64::max);
        let mut times = Table::new(["FROM", "MATCHES", ""].map(String::from));
        for (ms, count) in steps {
            let bar = "█".repeat((BAR_WIDTH * count / most).ceil() as usize);
            times.row([
                Cell::from(units::timestamp(Some(from_ms(ms)))),
                Cell::number(count.to_string()),
                Cell::from(bar),
            ]);
        }
        format!("{}\n{}", tasks.render(terminal::width()), times.render(terminal::width()))
    }
}

/// Enough of a container's id for `--run`.
fn short_run(source: &Source) -> &str {
    source.container_id.get(..8).unwrap_or(&source.container_id)
}

fn render_match(found: &Match) -> String {
    let source = found.source.clone().unwrap_or_default();
    let place = escape(&format!("{} {}:{}", short_run(&source), source.file, found.offset));
    let prefix = [
        paint(DIM, units::timestamp(found.time)),
        paint(ACCENT, escape(source_name(&source))),
        paint(DIM, place),
    ]
    .join(" ");
    let part =
        |start: usize, end: usize| output_line(found.line.as_bytes().get(start..end).unwrap_or_default());
    let (mut line, mut done) = (String::new(), 0);
    for (start, end) in found.highlights.iter().map(|it| (it.start as usize, it.end as usize)) {
        line += &(part(done, start) + &paint(ERROR.bold(), part(start, end)));
        done = end;
    }
    line += &(part(done, found.line.len()) + if found.is_cut { "…" } else { "" });
    let around = |lines: &[String]| {
        lines.iter().map(|line| format!("{prefix} - {}\n", output_line(line.as_bytes()))).collect::<String>()
    };
    format!("{}{prefix} | {line}\n{}", around(&found.before), around(&found.after))
}
