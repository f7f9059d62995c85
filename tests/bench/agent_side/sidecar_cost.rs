//! What one sidecar costs its host: with 100 containers, and with 1,000 among finished sandboxes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use sidelight_demo::{Framework, FrameworkInfo, Task};
use sidelight_proto::time::{from_ms, now_ms};
use sidelight_proto::v1::usage_service_client::UsageServiceClient;
use sidelight_proto::v1::{GetHistoryRequest, ListRunsRequest, SampleSource};
use tokio::time::sleep;

use super::cgroups::{self, Cgroups, FILES};
use super::site::{self, GIVE_UP, Site};
use super::threads::Threads;
use crate::report::{Report, Row};
use crate::{Settings, process};

const TASK: &str = "echo started; while sleep 10; do :; done";
/// The sidecar's threads that deal with output and with file events.
const FILE_THREADS: [&str; 2] = ["output", "file-events"];
/// The sidecar has finished starting once those threads have rested this long.
const SETTLED: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(500);
const FINISHED_AGE: Duration = Duration::from_secs(86_400);

struct Cost {
    /// In each second, as is the next.
    cpu_ms: f64,
    bare_loop_ms: f64,
    peak_mib: f64,
    private_mib: f64,
    file_thread_turns: u64,
    file_uses: usize,
    cgroups: &'static str,
}

pub(crate) async fn run(binary: &Path, settings: &Settings, report: &mut Report) -> Result<()> {
    let (few, many, finished, seconds) =
        if settings.quick { (10, 30, 300, 5) } else { (100, 1000, 20_000, 30) };
    let small = measure(binary, few, 0, seconds).await?;
    let times = small.cpu_ms / small.bare_loop_ms;
    report.add(Row {
        what: format!("Sidecar: {few} containers every second, on {}", small.cgroups),
        sidelight: format!(
            "{:.2} ms of CPU a second ({times:.2} times the loop); {:.1} MiB resident at most, \
             of which {:.1} is data and the rest pages of the program",
            small.cpu_ms, small.peak_mib, small.private_mib
        ),
        beside: format!("a bare loop over the same files: {:.2} ms a pass", small.bare_loop_ms),
        goal: "twice the loop's CPU; 6 MiB of data",
        met: !settings.quick && times <= 2.0 && small.private_mib <= 6.0,
    });

    let large = measure(binary, many, finished, seconds).await?;
    let (cpu_times, memory_times) = (large.cpu_ms / small.cpu_ms, large.peak_mib / small.peak_mib);
    report.add(Row {
        what: format!("Sidecar: {many} containers on {}, and {finished} finished sandboxes", large.cgroups),
        sidelight: format!(
            "{:.1} ms of CPU a second; {:.1} MiB; in {seconds} s, {} opens or reads of sandbox files and {} \
             wake-ups of the threads that follow them",
            large.cpu_ms, large.peak_mib, large.file_uses, large.file_thread_turns
        ),
        beside: format!(
            "{cpu_times:.1} times its CPU at {few}, and {memory_times:.1} times its memory; the bare loop: {:.1} ms",
            large.bare_loop_ms
        ),
        goal: "no worse than linear; idle files cost no polling",
        met: !settings.quick
            && cpu_times.max(memory_times) <= (many / few) as f64
            && (large.file_uses, large.file_thread_turns) == (0, 0),
    });
    Ok(())
}

async fn measure(binary: &Path, containers: usize, finished: usize, seconds: u32) -> Result<Cost> {
    // Dropped last, when their processes have gone.
    let mut cgroups = Cgroups::new()?;
    let mut site = Site::start(binary, 1).await?;
    let framework = site.cluster.register(FrameworkInfo::new("services"));
    let mut sandboxes = leave_sandboxes(&site, &framework, finished)?;
    let task = |id: String| (&framework, id.clone(), Task::new(&id, TASK).resources(0.1, 64.0));
    site.launch(&(0..containers).map(|number| task(format!("service.{number}"))).collect::<Vec<_>>()).await?;
    sandboxes.extend(site.tasks.iter().map(|task| task.sandbox.clone()));
    let files = site.tasks.iter().map(|task| cgroups.add(task)).collect::<Result<Vec<_>>>()?;

    let sidecar = site.start_sidecars(Some(cgroups.mount())).await?.remove(0);
    site.until_runs_stored(containers + finished).await?;
    let mut threads = Threads::of(&sidecar);
    until_settled(&mut threads).await?;
    let uses = FileUses::watch(&sandboxes)?;

    let all_files = files.concat();
    threads.look()?;
    let (cpu_before, turns_before, reads_before) =
        (threads.cpu(), threads.turns(&FILE_THREADS), threads.reads()?);
    let (began, began_ms) = (Instant::now(), now_ms());
    let bare_loop = std::thread::spawn(move || cgroups::bare_loop(&all_files, seconds));
    for look in 1..=2 * seconds {
        tokio::time::sleep_until((began + LOOK_EVERY * look).into()).await;
        threads.look()?;
    }
    let per_second = |cpu: Duration| cpu.as_secs_f64() * 1e3 / f64::from(seconds);
    let cost = Cost {
        cpu_ms: per_second(threads.cpu() - cpu_before),
        bare_loop_ms: per_second(bare_loop.join().ok().context("the bare loop panicked")??),
        peak_mib: sidecar.peak_resident_mib()?,
        private_mib: threads.private_mib()?,
        file_thread_turns: threads.turns(&FILE_THREADS) - turns_before,
        file_uses: uses.count(),
        cgroups: if cgroups.are_real { "real cgroups (v1)" } else { "plain files in the place of cgroups" },
    };

    let (reads, due) =
        (threads.reads()? - reads_before, (FILES.len() * containers) as u64 * u64::from(seconds - 1));
    ensure!(reads >= due, "the sidecar made {reads} reads, and a sample a second takes {due}");
    check_samples(&site, &files, began_ms, seconds).await?;
    check_that_a_write_is_counted(&site, &mut threads, &uses).await?;
    Ok(cost)
}

/// Makes the sandboxes of runs that ended a day ago.
fn leave_sandboxes(site: &Site, framework: &Framework, count: usize) -> Result<Vec<PathBuf>> {
    let leave = |number| {
        let container_id = uuid::Uuid::new_v4().to_string();
        let sandbox =
            site::sandbox(&site.cluster.agents()[0], framework, &format!("job.{number}"), &container_id);
        fs::create_dir_all(&sandbox)?;
        fs::write(sandbox.join("stdout"), "done\n")?;
        fs::write(sandbox.join("stderr"), "")?;
        File::open(&sandbox)?.set_modified(SystemTime::now() - FINISHED_AGE)?;
        Ok(sandbox)
    };
    (0..count).map(leave).collect()
}

/// A sidecar that polls never settles. It is measured all the same, and its counts show that.
async fn until_settled(threads: &mut Threads) -> Result<()> {
    let (began, mut resting_since, mut turns) = (Instant::now(), Instant::now(), 0);
    while resting_since.elapsed() < SETTLED && began.elapsed() < GIVE_UP {
        sleep(LOOK_EVERY).await;
        threads.look()?;
        if std::mem::replace(&mut turns, threads.turns(&FILE_THREADS)) != turns {
            resting_since = Instant::now();
        }
    }
    Ok(())
}

/// Each run must have the CPU time that its cgroup showed, and each second all the containers.
async fn check_samples(site: &Site, files: &[Vec<PathBuf>], began_ms: i64, seconds: u32) -> Result<()> {
    let counters = || -> Result<Vec<f64>> {
        files.iter().map(|files| Ok(fs::read_to_string(&files[0])?.trim().parse::<f64>()? / 1e9)).collect()
    };
    let before = counters()?;
    sleep(Duration::from_secs(2)).await;
    let mut client = UsageServiceClient::new(process::channel(site.address).await?);
    let (mut stored, mut request) =
        (HashMap::new(), ListRunsRequest { live: Some(true), ..Default::default() });
    loop {
        let page = client.list_runs(request.clone()).await?.into_inner();
        stored.extend(page.runs.into_iter().map(|run| (run.container_id.clone(), run)));
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    for (task, (least, most)) in site.tasks.iter().zip(before.into_iter().zip(counters()?)) {
        let run =
            stored.get(&task.container_id).with_context(|| format!("{} is not stored", task.task_id))?;
        ensure!(
            run.source() == SampleSource::CgroupV1
                && run.cpu_seconds.is_some_and(|cpu| (least - 1e-9..=most + 1e-9).contains(&cpu)),
            "{} has {:?} CPU seconds from {:?}, and its cgroup went from {least} to {most}",
            task.task_id,
            run.cpu_seconds,
            run.source()
        );
    }

    let since_ms = began_ms / 1000 * 1000;
    let request = GetHistoryRequest {
        since: Some(from_ms(since_ms)),
        until: Some(from_ms(since_ms + i64::from(seconds) * 1000)),
        step_seconds: Some(1.0),
        ..Default::default()
    };
    let series = client.get_history(request).await?.into_inner().series;
    let coverages =
        series.iter().flat_map(|series| &series.points).filter_map(|point| point.coverage.as_ref());
    let whole =
        coverages.filter(|coverage| coverage.containers_measured as usize == site.tasks.len()).count();
    ensure!(whole == seconds as usize, "history has every container in {whole} of {seconds} seconds");
    Ok(())
}

/// Both counts must be able to rise, or their zeros would show nothing.
async fn check_that_a_write_is_counted(site: &Site, threads: &mut Threads, uses: &FileUses) -> Result<()> {
    let mut stdout = site.tasks[0].stdout()?;
    threads.look()?;
    let (turns, _our_own_open) = (threads.turns(&FILE_THREADS), uses.count());
    stdout.write_all(b"awake\n")?;
    sleep(LOOK_EVERY).await;
    threads.look()?;
    ensure!(threads.turns(&FILE_THREADS) > turns && uses.count() > 0, "a write to a file went uncounted");
    Ok(())
}

/// The kernel's reports of anyone's opening or reading a file in a sandbox.
struct FileUses(OwnedFd);

impl FileUses {
    fn watch(sandboxes: &[PathBuf]) -> Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        for sandbox in sandboxes {
            inotify::add_watch(&events, sandbox, WatchFlags::OPEN | WatchFlags::ACCESS)
                .context("cannot watch every sandbox; raise the sysctl fs.inotify.max_user_watches")?;
        }
        Ok(Self(events))
    }

    /// Since the last count.
    fn count(&self) -> usize {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.0, &mut buffer);
        let kinds = std::iter::from_fn(|| reader.next().ok().map(|event| event.events()));
        kinds.filter(|kind| !kind.contains(ReadFlags::ISDIR)).count()
    }
}
