//! Tables, JSON, colour, variables and exit codes, against scripted answers.

use sidelight_proto::{time::from_ms, v1::*};
use tokio::{io::AsyncWriteExt, net::TcpSocket};

use crate::commands::{
    mock::{Mock, MockServer, listen, run_of},
    support::{finish, run, sidelight},
};

fn row(name: &str, cores: Option<f64>) -> UsageRow {
    let cpu = ResourceUsage {
        used: cores,
        allocated: Some(2.0),
        percent_of_allocated: cores.map(|cores| cores * 50.0),
        ..Default::default()
    };
    UsageRow {
        key: Some(Key { framework_id: format!("id-{name}"), ..Default::default() }),
        framework_name: name.to_owned(),
        containers: 1,
        containers_measured: cores.is_some().into(),
        cpu: Some(cpu),
        ..Default::default()
    }
}

async fn serve_usage() -> MockServer {
    let usage = GetUsageResponse {
        rows: vec![
            row("blind", None),
            row("idle\x1b[2J", Some(0.0)),
            UsageRow { shared: true, ..row("日本", Some(0.5)) },
        ],
        total: Some(UsageRow { containers: 3, ..row("", Some(0.5)) }),
        row_count: 3,
        window_seconds: 10.0,
        coverage: Some(Coverage {
            agents_expected: 2,
            agents_reporting: 1,
            containers_running: 3,
            containers_measured: 2,
            ..Default::default()
        }),
        ..Default::default()
    };
    Mock { usage, runs: ["a", "b", "c"].map(run_of).into(), ..Default::default() }.serve().await
}

#[tokio::test]
async fn usage_tells_idle_from_unmeasured() {
    let expected = r"FRAMEWORK    RUNS    CPU  ALLOC  %ALLOC  MEMORY  ALLOC  %ALLOC
日本            1  0.500  2.000   25.0%       -      -       -  shared
idle\x1b[2J     1  0.000  2.000    0.0%       -      -       -
blind           1      -  2.000       -       -      -       -  1 unmeasured
TOTAL           3  0.500  2.000   25.0%       -      -       -

CPU is in cores, over the last 10s. Memory is RSS.
A shared row shows its whole container, which the total counts once.
Incomplete: 1/2 agents reporting, 2/3 containers measured. `sidelight doctor` says why.
";
    assert_eq!(run(&serve_usage().await.address, "usage").await.exited(0).stdout, expected);
}

#[tokio::test]
async fn waste_is_ranked_and_shown_for_what_is_measured() {
    let with = |name, containers, used, allocated, waste, unmeasured| {
        let (allocated, unmeasured_allocated) = (Some(allocated), Some(unmeasured));
        let cpu = Some(ResourceUsage { used, allocated, waste, unmeasured_allocated, ..Default::default() });
        UsageRow { cpu, containers, ..row(name, used) }
    };
    let rows = vec![
        with("busy", 1, Some(0.8), 6.0, Some(0.2), 5.0),
        with("dark", 0, None, 3.0, None, 3.0),
        with("lazy", 1, Some(0.1), 1.0, Some(0.9), 0.0),
    ];
    let coverage = Coverage {
        agents_expected: 1,
        agents_reporting: 1,
        seconds_with_data: Some(240.0),
        percent_with_data: Some(0.01),
        ..Default::default()
    };
    let usage = GetUsageResponse { rows, coverage: Some(coverage), ..Default::default() };
    let server = Mock { usage, ..Default::default() }.serve().await;
    let stdout = run(&server.address, "usage --sort cpu-waste").await.exited(0).stdout;
    let lines: Vec<_> =
        stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let expected = [
        "lazy 1 0.100 1.000 - - - - 0.900",
        "busy 1 0.800 6.000 - - - - 0.200 partly unmeasured",
        "dark - - 3.000 - - - - - unmeasured",
    ];
    assert_eq!(lines[1..4], expected);

    let stdout = run(&server.address, "usage --since 30d").await.exited(0).stdout;
    assert!(stdout.contains("Incomplete: ") && stdout.contains("data for only 4m of the period"), "{stdout}");
}

#[tokio::test]
async fn json_joins_all_pages() {
    let server = serve_usage().await;
    for (args, list) in [("usage --json", "rows"), ("runs --json", "runs")] {
        let answer = run(&server.address, args).await.exited(0).json();
        assert_eq!(
            (answer[list].as_array().unwrap().len(), answer["next_page_token"].as_str()),
            (3, Some(""))
        );
    }
}

#[tokio::test]
async fn variables_stand_in_for_flags() {
    let server = serve_usage().await;
    for (variables, start) in [
        (&[("SIDELIGHT_JSON", "1")][..], "{"),
        (&[("SIDELIGHT_JSON", "no"), ("SIDELIGHT_GROUP_BY", "")], "FRAMEWORK"),
        (&[("SIDELIGHT_GROUP_BY", "role,app")], "ROLE"),
        (&[("SIDELIGHT_COLOR", "always")], "\x1b[1m"),
        (&[("CLICOLOR_FORCE", "1")], "\x1b[1m"),
        (&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")], "FRAMEWORK"),
    ] {
        let child = sidelight(&server.address, "usage").envs(variables.iter().copied()).spawn().unwrap();
        let stdout = finish(child).await.exited(0).stdout;
        assert!(stdout.starts_with(start), "{variables:?}: {stdout}");
    }
}

#[tokio::test]
async fn a_closed_pipe_is_not_an_error() {
    let server = serve_usage().await;
    for args in ["usage", "runs --json", "completions zsh", "--help"] {
        let (_, writer) = std::io::pipe().unwrap();
        let child = sidelight(&server.address, args).stdout(writer).spawn().unwrap();
        assert_eq!(finish(child).await.exited(0).stderr, "");
    }
}

#[tokio::test]
async fn mistakes_are_refused_with_the_remedy() {
    let server = serve_usage().await;
    for (args, remedy) in [
        ("usage -g tusk", "task, run, agent, label:KEY"),
        ("usage --since 60", "90m"),
        ("usage --server zk://box", "http or https"),
        ("usage --task=", "empty"),
        ("logs", "sidelight logs TASK"),
        ("logs -f --tail 3", "--since"),
        ("advise --target 0.7", "such as 70"),
        ("forecast --values -", "no numbers"),
    ] {
        let stderr = run(&server.address, args).await.exited(2).stderr;
        assert!(stderr.contains(remedy), "{args}: {stderr}");
    }
}

#[tokio::test]
async fn nothing_listening_gets_one_message_with_the_url_and_the_fix() {
    // Bound and not listening, so that the port stays ours.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    for args in ["usage", "logs -f"] {
        let stderr = run(&address, args).await.exited(3).stderr;
        assert!(
            stderr.starts_with(&format!("error: nothing is listening at http://{address}\n")),
            "{stderr}"
        );
        assert!(stderr.contains("--server") && stderr.lines().count() == 2, "{stderr}");
    }
}

#[tokio::test]
async fn a_server_that_is_not_an_aggregator_is_called_so() {
    let listener = listen().await;
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        }
    });
    let stderr = run(&address, "usage").await.exited(3).stderr;
    assert!(stderr.contains(&address) && stderr.contains("not a Mesos"), "{stderr}");
}

#[tokio::test]
async fn csv_leaves_a_hole_empty_and_a_name_inert() {
    let point = |ms, used| Point {
        time: Some(from_ms(ms)),
        cpu: Some(PointValue { used, ..Default::default() }),
        ..Default::default()
    };
    let series = Series {
        name: "=a,b".into(),
        points: vec![point(0, Some(0.0)), point(60_000, None)],
        ..Default::default()
    };
    let history = GetHistoryResponse {
        series: vec![series],
        warnings: vec!["a block is damaged".into()],
        ..Default::default()
    };
    let outcome =
        run(&Mock { history, ..Default::default() }.serve().await.address, "history --csv").await.exited(0);
    let lines: Vec<_> = outcome.stdout.lines().map(|line| line.trim_end_matches(',')).collect();
    assert!(lines[0].starts_with("time,name,cpu_used,"), "{}", lines[0]);
    assert_eq!(lines[1..], ["1970-01-01T00:00:00Z,\"'=a,b\",0", "1970-01-01T00:01:00Z,\"'=a,b\""]);
    assert_eq!(outcome.stderr, "warning: a block is damaged\n");
}

#[tokio::test]
async fn doctor_tells_a_shared_problem_once_and_fails_only_for_an_error() {
    for (severity, code) in [(Severity::Warning, 0), (Severity::Error, 7)] {
        let finding = |host: &str| Finding {
            severity: severity.into(),
            hostname: host.into(),
            remedy: "Mend it.".into(),
            ..Default::default()
        };
        let diagnosis = DiagnoseResponse { findings: vec![finding("a"), finding("b")], ..Default::default() };
        let stdout = run(&Mock { diagnosis, ..Default::default() }.serve().await.address, "doctor")
            .await
            .exited(code)
            .stdout;
        assert!(stdout.contains("on a, b") && stdout.matches("Remedy: Mend it.").count() == 1, "{stdout}");
    }
}
