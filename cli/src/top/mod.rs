//! `sidelight top`: a live view that goes from frameworks to tasks to output.

mod app;
mod draw;
mod feed;
mod list;
mod output;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::time::Duration;

use futures_util::StreamExt;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;

use self::app::{App, Effect};
use crate::client::{Client, ServerArgs};
use crate::commands::usage::{self, Sort};
use crate::error::{Error, Result};
use crate::parsers::parse_nonzero_duration;
use crate::select::SelectorArgs;

/// However fast a task prints, the screen is drawn no more often than this.
const FRAME_INTERVAL: Duration = Duration::from_millis(50);
/// This many keys may wait to be handled.
const MAX_QUEUED_KEYS: usize = 64;

/// Browse frameworks, their tasks and their output, live
#[derive(clap::Args)]
#[command(after_help = "\
Keys: arrows or j and k move, Enter opens, Esc goes back, / filters, s sorts, e shows stderr, q quits.

Examples:
  sidelight top                         the whole cluster
  sidelight top --agent node17          what runs on one agent
  sidelight top --sort memory-waste     who holds memory and does not use it")]
pub(crate) struct Args {
    /// What to put first
    #[arg(long, value_name = "BY", default_value = "cpu")]
    sort: Sort,
    /// The time between updates
    #[arg(long, value_name = "DURATION", value_parser = parse_nonzero_duration, default_value = "1s")]
    refresh: Duration,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    selector: SelectorArgs,
}

pub(crate) async fn run(args: Args) -> Result {
    if !io::stdout().is_terminal() {
        return Err(Error::bad_request(
            "top needs a terminal; `sidelight usage --watch` writes to a pipe or a file",
        ));
    }
    let client = args.server.client()?;
    let mut app = App::new(args.selector.resolve(&client).await?, args.sort);
    // A wrong address is reported before the screen is taken over.
    app.frameworks.set_answer(
        usage::fetch(&client, app.frameworks.request(), args.sort, Some(usage::PAGE_SIZE)).await?,
        args.sort,
    );

    let result = match ratatui::try_init() {
        Ok(mut screen) => event_loop(&mut screen, &client, app, args.refresh).await,
        Err(error) => Err(error.into()),
    };
    result.and(ratatui::try_restore().map_err(Error::from))
}

async fn event_loop(
    screen: &mut DefaultTerminal,
    client: &Client,
    mut app: App,
    refresh: Duration,
) -> Result {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let colored = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let mut events = terminal_events();
    let mut updates = feed::updates(client, app.query(), refresh);
    let mut frames = tokio::time::interval(FRAME_INTERVAL);
    frames.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut changed = true;
    loop {
        tokio::select! {
            biased;
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
            event = events.recv() => match event.transpose()? {
                Some(Event::Key(key)) => match app.on_key(key) {
                    Effect::Quit => return Ok(()),
                    Effect::Query => updates = feed::updates(client, app.query(), refresh),
                    Effect::Draw => {}
                },
                Some(_) => {}
                None => return Ok(()),
            },
            _ = frames.tick(), if changed => {
                screen.draw(|frame| draw::draw(frame, &mut app, client.url(), colored))?;
                changed = false;
                continue;
            }
            Some(update) = updates.next() => app.update(update),
        }
        changed = true;
    }
}

/// Keys and resizes, read on a thread of their own because reading blocks.
fn terminal_events() -> mpsc::Receiver<io::Result<Event>> {
    let (sender, receiver) = mpsc::channel(MAX_QUEUED_KEYS);
    std::thread::spawn(move || while sender.blocking_send(event::read()).is_ok() {});
    receiver
}
