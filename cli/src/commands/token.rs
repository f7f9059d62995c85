//! `sidelight token`: makes, lists and revokes the tokens in the aggregator's file.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use sidelight_aggregator::{NewToken, Right, add_token, list_tokens, revoke_token};

use crate::error::{Error, Result};
use crate::terminal;
use crate::terminal::table::Table;

/// Make, list or revoke tokens
#[derive(clap::Args)]
#[command(
    override_usage = "\
sidelight token NAME --tokens FILE --rights RIGHTS [--out FILE] [OPTIONS]
       sidelight token list --tokens FILE
       sidelight token revoke NAME --tokens FILE",
    after_help = "\
A new token is given only once, as the aggregator's file holds just its hash.
A running aggregator notices a change within two seconds.

Examples:
  sidelight token sidecars --tokens tokens.toml --rights push --out sidecar.token
  sidelight token etl --tokens tokens.toml --rights usage,output --only-principal etl --out etl.token
  sidelight token list --tokens tokens.toml
  sidelight token revoke etl --tokens tokens.toml"
)]
pub(crate) struct Args {
    /// The new token's name, or `list`, or `revoke`
    name: String,
    #[arg(hide = true, value_name = "NAME")]
    revoked: Option<String>,
    /// The file that the aggregator's --tokens names; it is made if it is missing
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// Any of: push (as a sidecar), usage, output (stdout and stderr), files (all of a sandbox)
    #[arg(long, value_name = "RIGHTS", value_delimiter = ',')]
    rights: Vec<Right>,
    /// Write the token to this new file, which only its owner can read, and not to stdout
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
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
    // The first release took any name, so with --rights even `list` names a new token. The flag's
    // variable may have been set for other commands.
    let has_rights_flag = env::args_os().any(|arg| arg.as_encoded_bytes().starts_with(b"--rights"));
    match (args.name.as_str(), &args.revoked) {
        (_, None) if has_rights_flag => make(args),
        ("list", None) => list(&args.tokens),
        ("revoke", Some(name)) => {
            revoke_token(&args.tokens, name).map_err(Error::failure)?;
            terminal::note(format!("{name} is revoked"));
            Ok(())
        }
        ("revoke", None) => Err(Error::bad_request("name the token, as in `sidelight token revoke etl`")),
        (_, Some(_)) => Err(Error::bad_request("give one name, or `list`, or `revoke` and a name")),
        (_, None) if args.rights.is_empty() => {
            Err(Error::bad_request("a new token needs --rights: any of push, usage, output and files"))
        }
        (_, None) => make(args),
    }
}

fn make(args: Args) -> Result {
    let mut token = NewToken::default();
    token.name = args.name;
    token.rights = args.rights;
    token.framework_ids = args.only_framework_id;
    token.principals = args.only_principal;
    token.roles = args.only_role;
    token.host = args.only_host;
    if let Some(out) = &args.out {
        return make_in_file(&args.tokens, &token, out);
    }
    let secret = add_token(&args.tokens, &token).map_err(Error::failure)?;
    // A warning must not land in the token's file.
    if let (Ok(out), Ok(err)) = (fs::metadata("/dev/stdout"), fs::metadata("/dev/stderr"))
        && out.is_file()
        && out.permissions().mode() & 0o044 != 0
        && (out.dev(), out.ino()) != (err.dev(), err.ino())
    {
        terminal::warn(
            "other users can read the file that the token goes to; use --out FILE, or chmod 600 it",
        );
    }
    terminal::write_raw(format!("{secret}\n").as_bytes())
}

/// Makes the file first, so that no token is added whose secret has nowhere to go.
pub(crate) fn make_in_file(tokens: &Path, token: &NewToken, out: &Path) -> Result {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(out).map_err(|error| {
        Error::failure(format!(
            "cannot make {}: {error}; give --out a new file that you may write",
            out.display()
        ))
    })?;
    let made = add_token(tokens, token).map_err(Error::failure).and_then(|secret| {
        writeln!(file, "{secret}").and_then(|()| file.sync_all()).or_else(|error| {
            revoke_token(tokens, &token.name).map_err(Error::failure)?;
            Err(Error::failure(format!("cannot write {}: {error}; no token was made", out.display())))
        })
    });
    if made.is_err() {
        fs::remove_file(out)?;
    }
    made
}

fn list(tokens: &Path) -> Result {
    let mut table = Table::new(["NAME", "RIGHTS", "LIMITED TO"]);
    for token in list_tokens(tokens).map_err(Error::failure)? {
        let rights: Vec<_> = token.rights.iter().map(|right| right.name()).collect();
        let limits = [
            ("framework", token.framework_ids),
            ("principal", token.principals),
            ("role", token.roles),
            ("host", Vec::from_iter(token.host)),
        ];
        let limits: Vec<_> = (limits.iter())
            .flat_map(|(kind, values)| values.iter().map(move |value| format!("{kind} {value}")))
            .collect();
        table.row([token.name.into(), rights.join(",").into(), limits.join(", ").into()]);
    }
    terminal::print(&table.render(terminal::width()))
}
