//! `sidelight token`: makes a token and adds it to the aggregator's file.

use std::path::PathBuf;

use sidelight_aggregator::{NewToken, Right, add_token};

use crate::error::{Error, Result};
use crate::terminal;

/// Make a token, print it, and add its hash to the aggregator's token file
#[derive(clap::Args)]
#[command(after_help = "\
The token is shown only this once. A running aggregator takes it up within a second or two.
To take a token back, delete its table from the file.

Examples:
  sidelight token sidecars --tokens tokens.toml --rights push > sidecar.token
  sidelight token grafana --tokens tokens.toml --rights usage > grafana.token
  sidelight token etl --tokens tokens.toml --rights usage,output --only-principal etl > etl.token")]
pub(crate) struct Args {
    /// A name that tells it from the others in the file
    name: String,
    /// The file that the aggregator's --tokens names; it is made if it is missing
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// Any of: push (as a sidecar), usage, output (stdout and stderr), files (all of a sandbox)
    #[arg(long, value_name = "RIGHTS", value_delimiter = ',', required = true)]
    rights: Vec<Right>,
    /// Read only the framework with this id (not name); repeat these three flags for more
    #[arg(long, value_name = "ID")]
    only_framework_id: Vec<String>,
    /// Read only the frameworks that registered with this principal
    #[arg(long, value_name = "PRINCIPAL")]
    only_principal: Vec<String>,
    /// Read only the runs that are charged to this role
    #[arg(long, value_name = "ROLE")]
    only_role: Vec<String>,
    /// Push only for the agent with this host name
    #[arg(long, value_name = "HOSTNAME")]
    only_host: Option<String>,
}

pub(crate) fn run(args: Args) -> Result {
    let mut token = NewToken::default();
    token.name = args.name;
    token.rights = args.rights;
    token.framework_ids = args.only_framework_id;
    token.principals = args.only_principal;
    token.roles = args.only_role;
    token.host = args.only_host;
    let secret = add_token(&args.tokens, &token).map_err(Error::failure)?;
    terminal::write_raw(format!("{secret}\n").as_bytes())
}
