//! What the demo runs.

use std::convert::Infallible;
use std::num::NonZeroU32;
use std::time::Duration;

use uuid::Uuid;

use crate::agent::Agent;
use crate::cluster::Cluster;
use crate::framework::Framework;
use crate::task::{Executor, FrameworkInfo, Task};

/// Shell functions for the tasks. `work N` counts to N thousand. `hold N` keeps N MB in memory.
const SHELL_FUNCTIONS: &str = r#"work() { n=$(($1 * 1000 / speed)); while [ $n -gt 0 ]; do n=$((n - 1)); done; }
hold() { held=$(printf "%$(($1 * 1000000))s" x); }"#;

/// Its load rises and falls every two minutes.
const WEB: &str = r#"hold 24; echo "listening on port 8080"; request=0
while :; do
  request=$((request + 1)); tide=$((request % 240 - 120)); cost=$((8 + ${tide#-} / 8))
  work $cost
  echo "GET /products/$((request * 37 % 900 + 100)) 200 ${cost}ms"
  [ $((request % 50)) -ne 0 ] || echo "warning: the stock service is slow" >&2
  sleep 0.5
done"#;

const SEARCH: &str = r#"hold 12; echo "index loaded"; query=0
while :; do query=$((query + 1)); work 15; echo "query $query: $((query * 13 % 40)) results"; sleep 2; done"#;

const CHECKOUT: &str = r#"hold 8; order=1000
while :; do order=$((order + 1)); work 20; echo "order $order paid"; sleep 1; done"#;

const PROXY: &str = r#"while :; do work 4; echo "upstream is healthy"; sleep 3; done"#;

const CHATTY: &str = r#"line=0
while :; do
  for queue in orders mail images billing audit; do
    line=$((line + 1)); echo "message $line: took $((line * 7 % 23)) items from $queue"
  done
  sleep 0.25
done"#;

const REPORT: &str = r#"hold 6
for percent in 20 40 60 80 100; do work 25; echo "progress $percent%"; sleep $step; done
echo "result $((number * 7919 % 10000)) rows""#;

const CRASH: &str =
    r#"echo "attempt $attempt"; work 80; echo "fatal: cannot reach the database" >&2; exit 1"#;

const REPORT_STEP: Duration = Duration::from_millis(600);
const PAUSE_BETWEEN_REPORTS: Duration = Duration::from_secs(2);
const PAUSE_BETWEEN_CRASHES: Duration = Duration::from_secs(3);

/// Services, batch jobs and a crash loop, under two frameworks.
#[non_exhaustive]
pub struct Workload<'a> {
    pub marathon: Framework,
    pub batch: Framework,
    cluster: &'a Cluster,
    speed: u32,
}

impl<'a> Workload<'a> {
    /// Registers the frameworks, and launches nothing yet.
    pub fn register(cluster: &'a Cluster) -> Self {
        let marathon = cluster.register(FrameworkInfo::new("marathon").role("web").checkpoint());
        let batch = cluster.register(FrameworkInfo::new("batch").role("analytics"));
        Self { marathon, batch, cluster, speed: 1 }
    }

    /// Makes reports and crashes come this many times as fast, and divides all tasks' work by the same.
    pub fn speed(self, speed: NonZeroU32) -> Self {
        Self { speed: speed.get(), ..self }
    }

    /// Runs the tasks on the cluster's agents. It never returns: drop it to stop launching tasks.
    ///
    /// # Panics
    /// If the cluster has no agent.
    pub async fn run(self) -> Infallible {
        let marathon = &self.marathon;
        for number in 0..3 {
            marathon.launch(self.agent(number), self.instance("shop", "web", WEB).resources(0.1, 96.0));
        }
        // The search service is allocated far more than it needs.
        marathon.launch(self.agent(1), self.instance("shop", "search", SEARCH).resources(2.0, 2048.0));
        marathon.launch(self.agent(2), self.instance("tools", "chatty", CHATTY).resources(0.1, 32.0));
        let pod = format!("shop_checkout.instance-{}", Uuid::new_v4());
        let member = |name, script| self.task(&format!("{pod}.{name}"), script, "shop").name(name);
        let members = vec![
            member("payments", CHECKOUT).resources(0.2, 64.0),
            member("proxy", PROXY).resources(0.1, 32.0),
        ];
        let executor_id = format!("instance-{}", pod.replace(".instance-", "."));
        marathon.launch_group(self.agent(0), &executor_id, members);

        tokio::select! {
            never = self.run_reports() => never,
            never = self.crash_loop() => never,
        }
    }

    fn agent(&self, number: usize) -> &Agent {
        &self.cluster.agents()[number % self.cluster.agents().len()]
    }

    fn with_functions(&self, script: &str) -> String {
        format!("{SHELL_FUNCTIONS}\nspeed={}\n{script}", self.speed)
    }

    fn task(&self, id: &str, script: &str, team: &str) -> Task {
        Task::new(id, &self.with_functions(script)).label("team", team)
    }

    /// An instance of the app `/group/app`, named as Marathon names it.
    fn instance(&self, group: &str, app: &str, script: &str) -> Task {
        self.task(&format!("{group}_{app}.{}", Uuid::new_v4()), script, group).name(&format!("{app}.{group}"))
    }

    async fn run_reports(&self) -> Infallible {
        let (mut number, step) = (0, (REPORT_STEP / self.speed).as_secs_f64());
        loop {
            number += 1;
            let id = format!("report-{number}");
            let report = self.task(&id, &format!("number={number}; step={step}\n{REPORT}"), "data");
            self.batch.launch(self.agent(number), report.name("report").resources(0.25, 64.0));
            self.batch.wait_for_end(&id).await;
            tokio::time::sleep(PAUSE_BETWEEN_REPORTS / self.speed).await;
        }
    }

    async fn crash_loop(&self) -> Infallible {
        let mut attempt = 0_u64;
        loop {
            attempt += 1;
            let id = format!("import-{attempt}");
            let looper =
                Executor::new("looper", &self.with_functions(&format!("attempt={attempt}\n{CRASH}")));
            let import = Task::new(&id, "true").name("import").label("team", "data");
            self.batch.launch_in(self.agent(2), &looper, import.resources(0.25, 64.0));
            self.batch.wait_for_end(&id).await;
            tokio::time::sleep(PAUSE_BETWEEN_CRASHES / self.speed).await;
        }
    }
}
