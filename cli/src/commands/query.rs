//! The flags of every command that asks one question about a selection.

use prost::{Message, Name};
use sidelight_proto::v1::Selector;

use crate::client::{Client, ServerArgs};
use crate::error::Result;
use crate::select::SelectorArgs;
use crate::terminal;

#[derive(clap::Args)]
pub(super) struct QueryArgs {
    /// Print the answer as JSON
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) server: ServerArgs,
    #[command(flatten)]
    pub(super) selector: SelectorArgs,
}

impl QueryArgs {
    /// A client, and the selector with its prefixes resolved.
    pub(super) async fn connect(&self) -> Result<(Client, Selector)> {
        let client = self.server.client()?;
        let selector = self.selector.resolve(&client).await?;
        Ok((client, selector))
    }

    pub(super) fn print<M: Message + Name>(&self, answer: &M, render: impl FnOnce() -> String) -> Result {
        if self.json { terminal::print_json(answer) } else { terminal::print(&render()) }
    }
}
