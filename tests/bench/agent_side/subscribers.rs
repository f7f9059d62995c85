//! The time from a write to a task's `stdout` until each of its followers has the line.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sidelight_demo::{FrameworkInfo, Task};
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::{
    Data, ReadOutputRequest, ReadOutputResponse, Selector, SubscribeOutputRequest, SubscribeOutputResponse,
    read_output_response as read, subscribe_output_response as subscribe,
};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::Streaming;
use tonic::transport::Channel;

use super::site::{GIVE_UP, Running, Site};
use crate::log_lines::LogLines;
use crate::report::{Report, Row, quantile_ms};
use crate::{Settings, process};

/// Each has its own role, and its tasks a label of their own.
const FRAMEWORKS: usize = 20;
const STREAMS_PER_CONNECTION: usize = 100;
/// For the sidecars to open the files of the runs that they have reported.
const OPENING_TIME: Duration = Duration::from_secs(3);
/// How long followers listen for a repeat after their last line.
const AFTERMATH: Duration = Duration::from_secs(2);

struct Size {
    agents: usize,
    tasks: usize,
    followers: usize,
    lines_per_second: u32,
    seconds: u32,
}

const FULL: Size = Size { agents: 10, tasks: 1000, followers: 5000, lines_per_second: 500, seconds: 30 };
const QUICK: Size = Size { agents: 2, tasks: 100, followers: 500, lines_per_second: 100, seconds: 5 };

/// All that will be written, in order of time.
struct Script {
    lines: Vec<Line>,
    /// For each task, the places of its lines in `lines`.
    by_task: Vec<Vec<usize>>,
}

struct Line {
    due: Duration,
    task: usize,
    text: Vec<u8>,
}

enum Responses {
    Read(Streaming<ReadOutputResponse>),
    Subscribed(Streaming<SubscribeOutputResponse>),
}

struct Follower {
    responses: Responses,
    /// By task id.
    places: HashMap<String, Place>,
}

/// How far a follower has come in one task's output.
#[derive(Default)]
struct Place {
    task: usize,
    lines: usize,
    offset: u64,
}

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let size = if settings.quick { QUICK } else { FULL };
    let mut site = Site::start(binary, size.agents).await?;
    let register =
        |group| site.cluster.register(FrameworkInfo::new(&name(group)).role(&format!("role-{group}")));
    let frameworks: Vec<_> = (0..FRAMEWORKS).map(register).collect();
    let task = |number| {
        let (id, group) = (format!("task.{number}"), group_of(number, &size));
        let task = Task::new(&id, "exec sleep 3600").resources(0.1, 64.0).label("team", &group.to_string());
        (&frameworks[group], id, task)
    };
    site.launch(&(0..size.tasks).map(task).collect::<Vec<_>>()).await?;
    let _sidecars = site.start_sidecars(None).await?;
    site.until_runs_stored(size.tasks).await?;
    sleep(OPENING_TIME).await;

    let script = Arc::new(Script::new(&size));
    let files = site.tasks.iter().map(Running::stdout).collect::<Result<Vec<_>>>()?;
    let wishes = wishes(&site.tasks, &size);
    let (address, cpu_before) = (site.address, site.aggregator()?.cpu_seconds()?);
    // On a thread of its own, so that the stand-in's replies to the sidecars are no part of the times.
    let following = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(play(address, wishes, script, files))
    });
    let (mut times, lines) = following.await??;

    let [median, p99, most] = [0.5, 0.99, 1.0].map(|share| quantile_ms(&mut times, share));
    eprintln!("the aggregator used {:.1} CPU seconds", site.aggregator()?.cpu_seconds()? - cpu_before);
    report.add(Row {
        what: format!(
            "From a task's write to a subscriber, p99: {} follow {} tasks on {} agents; {} lines a second, each to {:.1}",
            size.followers,
            size.tasks,
            size.agents,
            size.lines_per_second,
            times.len() as f64 / lines as f64
        ),
        sidelight: format!(
            "{p99:.1} ms (median {median:.1}, worst {most:.0}, {} deliveries); aggregator {:.0} MiB",
            times.len(),
            site.aggregator()?.peak_resident_mib()?
        ),
        beside: String::new(),
        goal: "25 ms",
        met: !settings.quick && p99 <= 25.0,
    });
    Ok(())
}

fn name(group: usize) -> String {
    format!("framework-{group}")
}

/// Tasks go to the agents in turn, so this puts every framework on every agent.
fn group_of(task: usize, size: &Size) -> usize {
    task / size.agents % FRAMEWORKS
}

impl Script {
    /// Lines come at random moments, from tasks picked at random.
    fn new(size: &Size) -> Self {
        let (mut random, mut texts) = (fastrand::Rng::with_seed(1), LogLines::new(2));
        let (mut script, mut due) = (Self { lines: Vec::new(), by_task: vec![Vec::new(); size.tasks] }, 0.0);
        for index in 0..(size.lines_per_second * size.seconds) as usize {
            due -= (1.0 - random.f64()).ln() / f64::from(size.lines_per_second);
            let (task, mut text) = (random.usize(..size.tasks), Vec::new());
            texts.write(&mut text);
            script.by_task[task].push(index);
            script.lines.push(Line { due: Duration::from_secs_f64(due), task, text });
        }
        script
    }

    /// Gives the moment just before each line's write.
    fn write(&self, mut files: Vec<File>) -> Result<Vec<Instant>> {
        let began = Instant::now();
        let write = |line: &Line| {
            std::thread::sleep(line.due.saturating_sub(began.elapsed()));
            let now = Instant::now();
            files[line.task].write_all(&line.text)?;
            Ok(now)
        };
        self.lines.iter().map(write).collect()
    }
}

/// What one follower asks for, and the tasks that it must then be given.
struct Wish {
    selector: Selector,
    is_read: bool,
    tasks: Vec<(String, usize)>,
}

/// Three followers for each framework: by its name, its role and its label. Of the others, which
/// follow one task each, half call `ReadOutput`.
fn wishes(tasks: &[Running], size: &Size) -> Vec<Wish> {
    let named = |task: usize| (tasks[task].task_id.clone(), task);
    let wide = (0..FRAMEWORKS).flat_map(|group| {
        let selectors = [
            Selector { framework: vec![name(group)], ..Default::default() },
            Selector { role: vec![format!("role-{group}")], ..Default::default() },
            Selector { label: vec![format!("team={group}")], ..Default::default() },
        ];
        let members = move || (0..size.tasks).filter(move |task| group_of(*task, size) == group);
        selectors.map(|selector| Wish { selector, is_read: false, tasks: members().map(named).collect() })
    });
    let narrow = (0..).map(|number| {
        let task = number % size.tasks;
        let is_read = (task + number / size.tasks).is_multiple_of(2);
        Wish { selector: tasks[task].selector(), is_read, tasks: vec![named(task)] }
    });
    wide.chain(narrow).take(size.followers).collect()
}

/// Gives the time of every delivery, and the number of lines.
async fn play(
    address: SocketAddr,
    wishes: Vec<Wish>,
    script: Arc<Script>,
    files: Vec<File>,
) -> Result<(Vec<Duration>, usize)> {
    let (mut followers, mut stops) = (JoinSet::new(), Vec::new());
    let mut wishes = wishes.into_iter().peekable();
    while wishes.peek().is_some() {
        let client = OutputServiceClient::new(process::channel(address).await?);
        let open = |wish| Follower::open(client.clone(), wish);
        let mut opening: JoinSet<_> = wishes.by_ref().take(STREAMS_PER_CONNECTION).map(open).collect();
        while let Some(follower) = timeout(GIVE_UP, opening.join_next()).await.context("a call hangs")? {
            let (stop, stopped) = oneshot::channel::<()>();
            stops.push(stop);
            followers.spawn(follower??.follow(script.clone(), stopped));
        }
    }
    let writer = script.clone();
    let written = tokio::task::spawn_blocking(move || writer.write(files)).await??;
    sleep(AFTERMATH).await;
    drop(stops);
    let mut times = Vec::new();
    while let Some(arrivals) = timeout(GIVE_UP, followers.join_next()).await.context("lines are missing")? {
        times.extend(arrivals??.into_iter().map(|(line, arrived)| arrived - written[line]));
    }
    Ok((times, written.len()))
}

impl Follower {
    /// Returns once the first response has come.
    async fn open(mut client: OutputServiceClient<Channel>, wish: Wish) -> Result<Self> {
        let selector = Some(wish.selector);
        let responses = if wish.is_read {
            let request = ReadOutputRequest { selector, follow: true, ..Default::default() };
            Responses::Read(client.read_output(request).await?.into_inner())
        } else {
            let request = SubscribeOutputRequest {
                selector,
                file: vec!["stdout".into()],
                lines: true,
                ..Default::default()
            };
            Responses::Subscribed(client.subscribe_output(request).await?.into_inner())
        };
        let places = wish.tasks.into_iter().map(|(id, task)| (id, Place { task, ..Place::default() }));
        let mut follower = Self { responses, places: places.collect() };
        ensure!(follower.next().await?.is_none(), "a task has printed something of its own");
        Ok(follower)
    }

    /// The next response's data, if it has any, and the place that it must continue.
    async fn next(&mut self) -> Result<Option<(Data, &mut Place)>> {
        let (data, place) = match &mut self.responses {
            Responses::Read(responses) => match responses.message().await?.context("a read ended")?.event {
                Some(read::Event::Start(_)) => return Ok(None),
                Some(read::Event::Data(data)) => (data, self.places.values_mut().next()),
                other => bail!("a reader got {other:?}"),
            },
            Responses::Subscribed(responses) => {
                let response = responses.message().await?.context("a subscription ended")?;
                match response.event {
                    None => return Ok(None),
                    Some(subscribe::Event::Data(data)) => {
                        (data, self.places.get_mut(&response.source.unwrap_or_default().task_id))
                    }
                    other => bail!("a subscriber got {other:?}"),
                }
            }
        };
        Ok(Some((data, place.context("a subscriber got output that it did not select")?)))
    }

    /// Checks that each of its tasks' lines comes once and in order, and gives when each came.
    async fn follow(
        mut self,
        script: Arc<Script>,
        mut stop: oneshot::Receiver<()>,
    ) -> Result<Vec<(usize, Instant)>> {
        let expected: usize = self.places.values().map(|place| script.by_task[place.task].len()).sum();
        let mut arrivals = Vec::with_capacity(expected);
        loop {
            let next = tokio::select! {
                next = self.next() => next?,
                _ = &mut stop, if arrivals.len() == expected => return Ok(arrivals),
            };
            let (Some((data, place)), now) = (next, Instant::now()) else { continue };
            ensure!(data.offset == place.offset, "data came at offset {}, not {}", data.offset, place.offset);
            place.offset += data.data.len() as u64;
            for text in data.data.split_inclusive(|byte| *byte == b'\n') {
                let line = script.by_task[place.task].get(place.lines).copied();
                let line = line.filter(|line| script.lines[*line].text == text);
                arrivals.push((line.context("a line came that was not the next one written")?, now));
                place.lines += 1;
            }
        }
    }
}
