use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use sidelight_mesos::address::{Address, Daemon};
use sidelight_mesos::agent::{Agent, LIMITS, Listing};
use sidelight_mesos::http::{Limits, Problem};
use tokio::net::{TcpListener, TcpSocket};

async fn agent(routes: Router, limits: Limits) -> Agent {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = Address::parse(&format!("{}/", listener.local_addr().unwrap()), Daemon::Agent).unwrap();
    tokio::spawn(async { axum::serve(listener, routes).await });
    Agent::new(address, limits, Default::default()).unwrap()
}

#[tokio::test]
async fn each_wrong_answer_gets_one_message_with_the_url_and_the_fix() {
    for (status, body, parts) in [
        (200, r#"{"pid":"master@10.0.0.1:5050","slaves":[]}"#, ["Mesos master, not an agent", "5051"]),
        (200, r#"{"slave/cpus_total":8.0}"#, ["did not answer as a Mesos agent", "no path"]),
        (200, "<html>", ["did not answer as a Mesos agent", "5051"]),
        (307, "", ["redirect", "5051"]),
        (401, "", ["401", "credentials"]),
        (403, "", ["403", "--acls"]),
        (404, "404 Not Found.", ["404", "no path"]),
        (503, "Agent has not finished recovery", ["503", "recovering"]),
    ] {
        let reply = (StatusCode::from_u16(status).unwrap(), [("location", "/flags")], body);
        let routes = Router::new().route("/state", get(move || async move { reply }));
        let agent = agent(routes, LIMITS).await;
        let message = agent.state().await.unwrap_err().to_string();
        assert!(message.starts_with(&agent.address().url("/state")), "{message}");
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[tokio::test]
async fn nothing_listening_names_the_address_and_the_agents_flag() {
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = Address::parse(&closed.local_addr().unwrap().to_string(), Daemon::Agent).unwrap();
    let message = Agent::new(address.clone(), LIMITS, Default::default())
        .unwrap()
        .flags()
        .await
        .unwrap_err()
        .to_string();
    assert!(
        [&address.url("/flags"), "refused", "--ip"].iter().all(|part| message.contains(part)),
        "{message}"
    );
}

#[tokio::test]
async fn a_reply_that_never_starts_or_is_too_large_is_given_up() {
    let routes = Router::new()
        .route("/state", get(std::future::pending::<()>))
        .route("/flags", get(|| async { " ".repeat(101) }));
    let timeout = Duration::from_millis(50);
    let short_timeout = agent(routes.clone(), Limits { timeout, ..LIMITS }).await;
    assert_eq!(short_timeout.state().await.unwrap_err().problem(), &Problem::TimedOut(timeout));
    let small = agent(routes, Limits { max_reply_bytes: 100, ..LIMITS }).await;
    assert_eq!(small.flags().await.unwrap_err().problem(), &Problem::TooLarge(100));
}

#[tokio::test]
async fn v1_calls_have_no_charset_and_impossible_figures_are_counted() {
    let answer = |headers: HeaderMap, call: String| async move {
        assert_eq!(headers["content-type"], "application/json");
        assert!(call.contains(r#""show_nested":true"#));
        r#"{"get_containers":{"containers":[{"container_id":{"value":"c"},"resource_statistics":
            {"cpus_user_time_secs":-1,"cpus_system_time_secs":1,"mem_rss_bytes":18446744073709547520,"mem_total_bytes":5}}]}}"#
    };
    let agent = agent(Router::new().route("/api/v1", post(answer)), LIMITS).await;
    let statistics = agent.containers(Listing::GetContainers).await.unwrap()[0].statistics;
    assert_eq!((statistics.cpu_nanos, statistics.rss_bytes, statistics.total_bytes), (None, None, Some(5)));
    assert_eq!(statistics.impossible_figures, 2);
}

#[tokio::test]
async fn a_reply_that_never_ends_is_given_up_at_the_limit() {
    let endless = || async {
        let pieces = std::iter::repeat_with(|| std::io::Result::Ok(vec![b' '; 4096]));
        axum::body::Body::from_stream(futures_util::stream::iter(pieces))
    };
    let agent =
        agent(Router::new().route("/state", get(endless)), Limits { max_reply_bytes: 1 << 20, ..LIMITS })
            .await;
    assert_eq!(agent.state().await.unwrap_err().problem(), &Problem::TooLarge(1 << 20));
}
