//! The demo, and the other commands against it.

use std::{fs, path::Path, time::Duration};

use rustix::process::Signal;
use tempfile::TempDir;
use tokio::{
    io::BufReader,
    process::{Child, ChildStdout},
};

use crate::commands::support::{Outcome, finish, read_until, run, sidelight, signal, with_timeout};

struct Demo {
    child: Child,
    _stdout: BufReader<ChildStdout>,
    greeting: String,
    server: String,
    folder: TempDir,
}

impl Demo {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut child = sidelight("", "demo --listen 127.0.0.1:0 --speed 5")
            .env("TMPDIR", folder.path())
            .spawn()
            .unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap());
        let greeting = read_until(&mut stdout, "Ctrl-C").await;
        let server = greeting.split_whitespace().find(|word| word.starts_with("http://")).unwrap().to_owned();
        Self { child, _stdout: stdout, greeting, server, folder }
    }

    /// Repeats a command until its output holds `expected`.
    async fn poll_until(&self, args: &str, expected: &str) -> Outcome {
        with_timeout(async {
            loop {
                let outcome = run(&self.server, args).await;
                assert!(matches!(outcome.code, Some(0 | 4)), "{args}: {}", outcome.stderr);
                if outcome.stdout.contains(expected) {
                    return outcome;
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        })
        .await
    }

    async fn stop(self, stop: Signal) {
        assert_ne!(processes_within(self.folder.path()), 0);
        signal(&self.child, stop);
        finish(self.child).await.exited(0);
        assert_eq!(fs::read_dir(self.folder.path()).unwrap().count(), 0);
        with_timeout(async {
            while processes_within(self.folder.path()) > 0 {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        })
        .await;
    }
}

/// Tasks run in their sandboxes, which are within the demo's folder.
fn processes_within(folder: &Path) -> usize {
    let directories =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path().join("cwd")).ok());
    directories.filter(|directory| directory.starts_with(folder)).count()
}

/// A demo is costly to run, so the checks share one.
#[tokio::test]
async fn the_commands_work_against_the_demo() {
    let demo = Demo::start().await;
    tokio::join!(
        suggestions_work_as_printed(&demo),
        the_made_up_past_is_labelled_and_is_enough_for_a_forecast_and_advice(&demo),
        the_commands_find_what_runs(&demo),
    );
    demo.stop(Signal::TERM).await;
}

#[tokio::test]
async fn ctrl_c_leaves_nothing_behind() {
    Demo::start().await.stop(Signal::INT).await;
}

async fn suggestions_work_as_printed(demo: &Demo) {
    assert!(demo.greeting.contains("stand-in") && demo.greeting.contains("/shop/web"), "{}", demo.greeting);
    let suggestions = demo.greeting.lines().filter(|line| line.starts_with("  ") && !line.starts_with("  #"));
    let suggestions: Vec<_> = suggestions.filter(|line| !line.contains(" top ")).collect();
    assert!(suggestions.len() >= 5, "{}", demo.greeting);
    demo.poll_until("logs --app import --since 1h", "fatal").await;
    for line in suggestions {
        // A command that lacked the demo's address would go to the default port, which is not ours.
        assert!(line.ends_with(demo.server.trim_start_matches("http://")), "{line}");
        let script = format!("set -o pipefail; {line} | head -n 3");
        let output = with_timeout(
            tokio::process::Command::new("bash").args(["-c", &script]).current_dir("/").output(),
        )
        .await
        .unwrap();
        assert!(output.status.success() && !output.stdout.is_empty(), "{line}: {output:?}");
    }
}

async fn the_made_up_past_is_labelled_and_is_enough_for_a_forecast_and_advice(demo: &Demo) {
    assert!(demo.greeting.contains("are made up"), "{}", demo.greeting);
    demo.poll_until("runs --app /shop/search", "made-up-").await;
    let forecast = run(&demo.server, "forecast --app /shop/web --json").await.exited(0).json();
    assert_eq!(forecast["history_too_short"], false, "{forecast}");
    let slow = run(&demo.server, "explain made-up-thumbnails --json").await.exited(0).stdout;
    assert!(slow.contains("BOTTLENECK_KIND_THROTTLED"), "{slow}");
    demo.poll_until("runs --cause out_of_memory", "made-up-export").await;
    let costs = demo.poll_until("cost -g label:team --since 2d", "shop").await.stdout;
    assert!(costs.contains("EUR"), "{costs}");
    let advice = demo.poll_until("advise --app /shop/search --json", "freed").await.json();
    assert!(advice["sizes"][0]["cpu"]["freed"].as_f64().unwrap() > 1.5, "{advice}");
}

async fn the_commands_find_what_runs(demo: &Demo) {
    let report = run(&demo.server, "logs -f report-1").await.exited(0).stdout;
    assert!(
        report.starts_with("progress 20%\n") && report.ends_with("progress 100%\nresult 7919 rows\n"),
        "{report}"
    );
    let found = run(&demo.server, "search -iw RESULT --task report-1 --exact").await.exited(0).stdout;
    assert!(found.lines().count() == 1 && found.ends_with(" stdout:66 | result 7919 rows\n"), "{found}");
    assert_eq!(
        run(&demo.server, "search -l 7919 --task report-1 --exact").await.exited(0).stdout,
        "report-1\n"
    );
    run(&demo.server, "search -c never-printed").await.exited(1);
    assert_eq!(
        run(&demo.server, "logs -f report-1 --exact --timestamps").await.exited(0).stdout.lines().count(),
        6
    );
    run(&demo.server, "search (").await.exited(2);
    let lines =
        run(&demo.server, "logs --app report --since 1h --grep 7919 --timestamps").await.exited(0).stdout;
    assert!(lines.contains(" report-1 | result 7919 rows\n"), "{lines}");
    assert_eq!(run(&demo.server, "logs --app report --until 1h").await.exited(0).stdout, "");
    assert!(run(&demo.server, "cost -g app --csv").await.exited(0).stdout.contains("\n/shop/search,"));
    demo.poll_until("logs shop_sea --grep ^index", "index loaded\n").await;
    demo.poll_until("logs --executor looper --stderr", "fatal: cannot reach the database").await;
    demo.poll_until("files tools_ch", "stdout").await;
    demo.poll_until("runs --executor loop", "Crash loop").await;

    let web = demo.poll_until("usage --app /shop/w -g app --json", "\"containers\": 3").await.json();
    assert!((web["total"]["cpu"]["allocated"].as_f64().unwrap() - 0.3).abs() < 1e-9, "{web}");
    assert_eq!(run(&demo.server, "logs shop_web").await.exited(5).stderr.matches("shop_web.").count(), 3);
}
