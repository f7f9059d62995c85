//! A PostgreSQL and an S3 server of the test's own, on loopback.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use sidelight_tests::{http_get, required, until};
use tempfile::TempDir;

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;
const USER: &str = "sidelight";
const S3_SECRET: &str = "only-for-this-test";
const BUCKET: &str = "blocks";

/// Both servers, running, from the programs that the environment names.
pub(crate) async fn start() -> (Postgres, S3) {
    let mut postgres = Postgres::create(required("SIDELIGHT_POSTGRES_BIN").into());
    let mut s3 = S3::create(required("SIDELIGHT_MINIO").into());
    tokio::join!(postgres.ensure_running(), s3.ensure_running());
    (postgres, s3)
}

/// A process with a folder and a port that outlast its restarts.
struct Server {
    home: TempDir,
    port: u16,
    child: Option<Child>,
    /// Ends it and its children at once.
    crash: Signal,
}

impl Server {
    fn new(crash: Signal) -> Self {
        let home = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir().unwrap();
        if geteuid().is_root() {
            chown(home.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        // Below the range from which the kernel gives ports to connections, which could take it during a restart.
        let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..30_000));
        let port = ports.find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()).unwrap();
        Self { home, port, child: None, crash }
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().env("HOME", self.home.path()).current_dir(self.home.path()).stdin(Stdio::null());
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn spawn(&mut self, command: &mut Command) {
        let log = File::options().create(true).append(true).open(self.home.path().join("log")).unwrap();
        self.child = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    fn stop(&mut self, signal: Signal) {
        if let Some(mut child) = self.child.take() {
            let _ = kill_process(Pid::from_child(&child), signal);
            child.wait().unwrap();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop(self.crash);
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.home.path().join("log")).unwrap_or_default());
        }
    }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) struct Postgres {
    programs: PathBuf,
    /// The primary, or the standby that is to be promoted.
    server: Server,
    standby: Option<Server>,
    is_failing_over: bool,
}

impl Postgres {
    fn create(programs: PathBuf) -> Self {
        let server = Server::new(Signal::QUIT);
        let settings = ["--pgdata=data", "--auth=trust", "--encoding=UTF8", "--no-sync", "--username", USER];
        succeed(server.command(programs.join("initdb")).args(settings));
        Self { programs, server, standby: None, is_failing_over: false }
    }

    /// It names the standby too, if there is one.
    pub(crate) fn url(&self) -> String {
        url_of([&self.server].into_iter().chain(&self.standby))
    }

    /// Returns once it takes commits.
    pub(crate) async fn ensure_running(&mut self) {
        if std::mem::take(&mut self.is_failing_over) {
            succeed(
                self.server.command(self.programs.join("pg_ctl")).args(["promote", "--wait", "-D", "data"]),
            );
            return self.add_standby().await;
        }
        if self.server.child.is_none() {
            run_postgres(&self.programs, &mut self.server);
            until(async || self.psql("SELECT 1").output().unwrap().status.success(), |is_up| *is_up).await;
        }
    }

    /// Makes a copy that each commit waits for. After a failover it is made where the old primary was.
    pub(crate) async fn add_standby(&mut self) {
        self.query("ALTER SYSTEM SET synchronous_standby_names = '*'");
        self.query("ALTER SYSTEM SET wal_retrieve_retry_interval = '200ms'");
        self.query("SELECT pg_reload_conf()");
        let (source, mut standby) =
            (url_of([&self.server]), self.standby.take().unwrap_or_else(|| Server::new(Signal::QUIT)));
        succeed(standby.command("rm").args(["-rf", "data"]));
        let copy =
            ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname", &source];
        succeed(standby.command(self.programs.join("pg_basebackup")).args(copy));
        run_postgres(&self.programs, &mut standby);
        self.standby = Some(standby);
        self.until_replicating().await;
    }

    async fn until_replicating(&self) {
        until(
            async || self.query("SELECT sync_state FROM pg_stat_replication"),
            |states| *states == ["sync"],
        )
        .await;
    }

    /// Crashes the primary. [`Self::ensure_running`] then promotes the standby.
    pub(crate) async fn lose_primary(&mut self) {
        self.until_replicating().await;
        self.crash();
        std::mem::swap(&mut self.server, self.standby.as_mut().unwrap());
        self.is_failing_over = true;
    }

    /// With its connections closed and a last checkpoint.
    pub(crate) fn shut_down(&mut self) {
        self.server.stop(Signal::INT);
    }

    /// With nothing written, so that it must recover from its log.
    pub(crate) fn crash(&mut self) {
        self.server.stop(self.server.crash);
    }

    /// The one column of each row.
    pub(crate) fn query(&self, sql: &str) -> Vec<String> {
        succeed(&mut self.psql(sql)).lines().map(str::to_owned).collect()
    }

    /// Sidelight's schema as plain SQL.
    pub(crate) fn dump(&self) -> String {
        let mut command = self.server.command(self.programs.join("pg_dump"));
        let sql = succeed(command.args(["--schema=sidelight", "--no-owner", "--inserts", &self.url()]));
        let is_sql = |line: &&str| !line.is_empty() && !line.starts_with("--") && !line.starts_with('\\');
        sql.lines().filter(is_sql).flat_map(|line| [line, "\n"]).collect()
    }

    pub(crate) fn restore(&self, dump: &Path) {
        let mut command = self.server.command(self.programs.join("psql"));
        succeed(
            command
                .args(["--no-psqlrc", "--set=ON_ERROR_STOP=1", &self.url()])
                .stdin(File::open(dump).unwrap()),
        );
    }

    fn psql(&self, sql: &str) -> Command {
        let mut command = self.server.command(self.programs.join("psql"));
        command.args([
            "--no-psqlrc",
            "--no-align",
            "--tuples-only",
            "--command",
            sql,
            &url_of([&self.server]),
        ]);
        command
    }
}

fn url_of<'a>(servers: impl IntoIterator<Item = &'a Server>) -> String {
    let hosts: Vec<_> = servers.into_iter().map(|server| format!("127.0.0.1:{}", server.port)).collect();
    format!("postgres://{USER}@{}/postgres?sslmode=disable", hosts.join(","))
}

fn run_postgres(programs: &Path, server: &mut Server) {
    let (mut command, port) = (server.command(programs.join("postgres")), server.port.to_string());
    server.spawn(command.args(["-D", "data", "-h", "127.0.0.1", "-k", "", "-p", &port]));
}

pub(crate) struct S3 {
    program: PathBuf,
    server: Server,
}

impl S3 {
    fn create(program: PathBuf) -> Self {
        let server = Server::new(Signal::KILL);
        // MinIO takes each folder for a bucket.
        succeed(server.command("mkdir").args(["-p", &format!("data/{BUCKET}")]));
        Self { program, server }
    }

    pub(crate) fn url(&self) -> String {
        format!("s3://{BUCKET}/faults?region=us-east-1&endpoint={}", self.endpoint())
    }

    /// With these keys, a client looks for no other credentials.
    pub(crate) const KEYS: &[(&str, &str)] =
        &[("AWS_ACCESS_KEY_ID", USER), ("AWS_SECRET_ACCESS_KEY", S3_SECRET)];

    /// Copies an object below the prefix into a file of the same name below `folder`.
    pub(crate) fn download(&self, name: &str, folder: &Path) {
        succeed(self.curl(name).arg("--create-dirs").arg("--output").arg(folder.join(name)));
    }

    pub(crate) fn upload(&self, name: &str, folder: &Path) {
        succeed(self.curl(name).arg("--upload-file").arg(folder.join(name)));
    }

    fn curl(&self, name: &str) -> Command {
        let mut command = Command::new("curl");
        command.args([
            "--silent",
            "--show-error",
            "--fail",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
        ]);
        command.args([
            "--user",
            &format!("{USER}:{S3_SECRET}"),
            "--header",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ]);
        command.arg(format!("{}/{BUCKET}/faults/{name}", self.endpoint()));
        command
    }

    fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.server.port)
    }

    /// Returns once it takes requests.
    pub(crate) async fn ensure_running(&mut self) {
        if self.server.child.is_some() {
            return;
        }
        let mut command = self.server.command(&self.program);
        command.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", S3_SECRET)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        let address = format!("127.0.0.1:{}", self.server.port);
        self.server.spawn(command.args(["server", "--quiet", "--address", &address, "data"]));
        let health = format!("{}/minio/health/cluster", self.endpoint());
        until(async || http_get(&health).await, |answer| matches!(answer, Some((200, _)))).await;
    }

    pub(crate) fn crash(&mut self) {
        self.server.stop(self.server.crash);
    }
}
