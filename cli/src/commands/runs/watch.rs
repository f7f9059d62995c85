//! `sidelight runs --watch`: a line for each event, as it happens.

use std::io::{self, IsTerminal};
use std::time::Duration;

use sidelight_proto::v1::{EventType, RunEvent, WatchRunsRequest};

use crate::client::Client;
use crate::client::retry::{self, Retry};
use crate::error::Result;
use crate::terminal::text::{escape, name_or};
use crate::terminal::{self, DIM, ERROR, PLAIN, WARNING, paint, units};

const RETRY_FOR: Duration = Duration::from_secs(600);

/// Follows until the user interrupts it.
pub(super) async fn follow(client: &Client, mut request: WatchRunsRequest, json: bool) -> Result {
    terminal::exit_on_closed_pipe();
    let mut retry = Retry::new(client, RETRY_FOR);
    let following = async {
        loop {
            let opened = client.tasks().watch_runs(request.clone()).await;
            let Some(mut stream) = retry.check(opened).await? else { continue };
            if request.cursor.is_empty() && request.since.is_none() && io::stdout().is_terminal() {
                terminal::note("watching for new events until Ctrl-C; --since 10m starts earlier");
            }
            while let Some(response) = retry.check(retry::next(stream.get_mut()).await).await? {
                retry.on_message(true);
                match &response.event {
                    Some(_) if json => terminal::print_json_line(&response)?,
                    Some(event) => terminal::print(&line(event))?,
                    None => {}
                }
                request.cursor = response.cursor;
            }
        }
    };
    terminal::until_interrupted(following).await
}

fn line(event: &RunEvent) -> String {
    let (run, outcome) = (event.run.clone().unwrap_or_default(), event.outcome.clone().unwrap_or_default());
    let (what, style) = match event.r#type() {
        EventType::RunStarted => ("started", DIM),
        EventType::CrashLoop => ("crash loop", ERROR.bold()),
        EventType::TaskUnreachable => ("unreachable", WARNING),
        _ if outcome.failed => ("failed", ERROR),
        _ => ("ended", PLAIN),
    };
    let who = match (&event.crash_loop, &event.task) {
        (Some(found), _) => format!("{}, {} times", name_or(&found.app, &found.executor_id), found.failures),
        (None, Some(task)) => task.task_id.clone(),
        (None, None) => format!("(executor {})", run.executor_id),
    };
    let place = format!(
        "{} on {}",
        name_or(&run.framework_name, &run.framework_id),
        name_or(&run.hostname, &run.agent_id)
    );
    let (time, what) = (units::timestamp(event.time), paint(style, format!("{what:11}")));
    let line = format!(
        "{time}  {what}  {}  {}  {}",
        escape(&who),
        paint(DIM, escape(&place)),
        escape(&outcome.summary)
    );
    format!("{}\n", line.trim_end())
}
