//! Starts Mesos's daemons and Sidelight's as separate processes, on loopback and in a temporary directory.
//!
//! Every part stops when it is dropped. Most checks need only a [`Stack`]; others put their own cluster
//! together from a [`Host`].

mod cgroups;
mod daemon;
mod docker;
mod mesos;
mod scheduler;
mod sidelight;
mod task;
mod units;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tempfile::TempDir;
use tokio::process::Child;
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{sleep, timeout};

pub(crate) use self::cgroups::is_version_2;
pub(crate) use self::daemon::Daemon;
pub(crate) use self::docker::Docker;
pub(crate) use self::mesos::{Agent, Isolation, Master};
pub(crate) use self::scheduler::{Scheduler, Status};
pub(crate) use self::sidelight::Sidelight;
pub(crate) use self::task::{MIB, Task};

/// How long anything is waited for. An unoptimised Mesos on a busy machine is slow.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);

/// The checks measure CPU time, so they take turns.
static TURN: Mutex<()> = Mutex::const_new(());

/// This machine, held by one check.
pub(crate) struct Host {
    prefix: PathBuf,
    directory: TempDir,
    /// Variables for the masters and agents that are started from now on.
    pub(crate) mesos_environment: Vec<(&'static str, String)>,
    _turn: MutexGuard<'static, ()>,
}

impl Host {
    /// Waits for the check's turn.
    pub(crate) async fn claim() -> Self {
        let prefix = PathBuf::from(sidelight_tests::required("SIDELIGHT_MESOS"));
        let agent = prefix.join("sbin/mesos-agent");
        assert!(
            agent.exists(),
            "there is no {}: SIDELIGHT_MESOS must be a prefix, such as /usr",
            agent.display()
        );
        assert!(rustix::process::geteuid().is_root(), "Mesos's cgroup isolators need root");
        // reqwest wants a TLS provider even for plain HTTP. The error says that one is installed already.
        let _ = sidelight_common::secret_file::crypto().install_default();
        let turn = TURN.lock().await;
        let directory = TempDir::with_prefix("sidelight-conformance-").unwrap();
        Self { prefix, directory, mesos_environment: Vec::new(), _turn: turn }
    }

    /// Makes a directory that is removed with the host.
    pub(crate) fn new_directory(&self, name: &str) -> PathBuf {
        let numbered = (1..).map(|number| self.directory.path().join(format!("{name}-{number}")));
        let path = numbered.into_iter().find(|path| !path.exists()).unwrap();
        fs::create_dir(&path).unwrap();
        path
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if thread::panicking() {
            self.directory.disable_cleanup(true);
            eprintln!("the logs and sandboxes are kept in {}", self.directory.path().display());
        }
    }
}

/// One master, one agent with its sidecar, an aggregator and a scheduler. They stop in the order of the fields.
pub(crate) struct Stack {
    pub(crate) scheduler: Scheduler,
    pub(crate) sidelight: Sidelight,
    pub(crate) agent: Agent,
    pub(crate) master: Master,
    _host: Host,
}

/// How a [`Stack`] differs from the defaults of Mesos and Sidelight.
#[derive(Default)]
pub(crate) struct Options<'a> {
    pub(crate) isolation: Isolation,
    pub(crate) logrotate: bool,
    pub(crate) checkpoint: bool,
    pub(crate) sidecar_flags: &'a [&'a str],
}

impl Stack {
    /// The aggregator is given no master, so all that it knows comes from the sidecar.
    pub(crate) async fn start(options: Options<'_>) -> Self {
        let host = Host::claim().await;
        let master = Master::start(&host, &["--registry=in_memory"]).await;
        let logger = if options.logrotate { mesos::logrotate_flags(&host) } else { Vec::new() };
        let logger: Vec<_> = logger.iter().map(String::as_str).collect();
        let agent = Agent::start(&host, &master.address, options.isolation, &logger).await;
        let mut sidelight = Sidelight::start(&host, &[]).await;
        sidelight.add_sidecar(&host, &agent, options.sidecar_flags).await;
        let scheduler = Scheduler::register(&master, "conformance", options.checkpoint).await;
        Self { scheduler, sidelight, agent, master, _host: host }
    }

    pub(crate) async fn launch(&mut self, task: &Task) {
        self.scheduler.launch(&self.agent, task).await;
    }
}

/// Tries until the attempt succeeds. Its last error is shown if it never does.
pub(crate) async fn eventually<T>(awaited: &str, mut attempt: impl AsyncFnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(last) => assert!(Instant::now() < deadline, "gave up waiting for {awaited}: {last}"),
        }
        sleep(Duration::from_millis(200)).await;
    }
}

/// Runs a tool of the host, which must succeed, and gives what it printed.
pub(crate) fn tool(program: &str, arguments: &[&str]) -> String {
    let output = Daemon::command(program)
        .args(arguments)
        .output()
        .unwrap_or_else(|error| panic!("{program}: {error}"));
    assert!(output.status.success(), "{program} {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// What a process with piped output has yet to print. It must succeed.
pub(crate) async fn finish(child: Child) -> Vec<u8> {
    let output = timeout(PATIENCE, child.wait_with_output()).await.expect("the process ends").unwrap();
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    output.stdout
}

#[track_caller]
pub(crate) fn assert_within(percent: f64, figure: &str, measured: Option<f64>, expected: f64) {
    let is_close = measured.is_some_and(|value| (value - expected).abs() <= expected * percent / 100.0);
    assert!(is_close, "{figure} is {measured:?}, which is not within {percent}% of {expected}");
}

/// A file of the repository.
pub(crate) fn repository_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

pub(crate) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn http_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).read_timeout(PATIENCE).build().unwrap()
}

/// The body of a successful reply.
async fn get(url: &str) -> Result<String, String> {
    let reply = async { http_client().get(url).send().await?.error_for_status()?.text().await };
    reply.await.map_err(|error| format!("{error:?}"))
}
