//! The file of webhooks: TOML with a table for each. No error quotes a URL or a secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::{Client, Proxy, Url};
use serde::Deserialize;
use sidelight_common::secret_file;
use sidelight_proto::json::parse_enum_field;
use sidelight_proto::v1::{Cause, EventType, Selector, WatchRunsRequest};
use toml::Spanned;

use crate::model::settings_file::{self, Mistake};
use crate::model::{Error, EventFilter, Selection};

pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_WEBHOOKS: usize = 100;
const MAX_NAME_BYTES: usize = 200;
const MAX_REQUESTS_PER_MINUTE: u32 = 6000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Json,
    Slack,
}

pub(crate) struct Webhook {
    pub(super) name: String,
    pub(super) url: Url,
    pub(super) secret: Option<String>,
    pub(super) format: Format,
    /// Its selection has only the selector.
    pub(super) filter: EventFilter,
    pub(super) quotes_stderr: bool,
    /// The least time between two requests.
    pub(super) pause: Duration,
    pub(super) client: Client,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as [on-call] above this line")]
struct Table {
    url: Option<Spanned<String>>,
    secret: Option<String>,
    format: Option<Spanned<String>>,
    events: Option<Spanned<Words>>,
    only_failed: Option<bool>,
    cause: Option<Spanned<Words>>,
    quote_stderr: Option<bool>,
    max_requests_per_minute: Option<Spanned<u32>>,
    ca_file: Option<Spanned<PathBuf>>,
    proxy: Option<Spanned<String>>,
    framework: Words,
    role: Words,
    app: Words,
    executor: Words,
    task: Words,
    run: Words,
    agent: Words,
    label: Words,
}

#[derive(Default, Deserialize)]
#[serde(untagged, expecting = "give a text in quotes, or a list of such")]
enum Words {
    One(String),
    Many(Vec<String>),
    #[default]
    #[serde(skip)]
    Absent,
}

impl From<Words> for Vec<String> {
    fn from(words: Words) -> Self {
        match words {
            Words::One(word) => vec![word],
            Words::Many(words) => words,
            Words::Absent => Vec::new(),
        }
    }
}

pub(crate) fn load(path: &Path) -> Result<Vec<Webhook>, Error> {
    settings_file::load(path, parse)
}

fn parse(text: &str) -> Result<Vec<Webhook>, Mistake> {
    let tables: BTreeMap<Spanned<String>, Table> = toml::from_str(text).map_err(|error| {
        // The message for a value of the wrong type would quote it.
        let wanted =
            error.message().strip_prefix("invalid type").and_then(|rest| rest.rsplit_once(", expected "));
        let problem = wanted.map_or(error.message().to_owned(), |(_, wanted)| format!("expected {wanted}"));
        (error.span().unwrap_or_default(), problem)
    })?;
    if !(1..=MAX_WEBHOOKS).contains(&tables.len()) {
        let problem =
            format!("it has {} webhooks; give 1 to {MAX_WEBHOOKS} tables such as [on-call]", tables.len());
        return Err((0..0, problem));
    }
    tables.into_iter().map(|(name, table)| webhook(name, table)).collect()
}

fn webhook(name: Spanned<String>, table: Table) -> Result<Webhook, Mistake> {
    let at_name = |problem: &str| (name.span(), problem.to_owned());
    if name.get_ref().len() > MAX_NAME_BYTES {
        return Err(at_name("the name is too long; shorten it"));
    }
    let url = parse_url("url", &table.url.ok_or_else(|| at_name("this webhook has no url; add one"))?)?;
    let format = match table.format {
        None => Format::Json,
        Some(word) if word.get_ref().trim().eq_ignore_ascii_case("json") => Format::Json,
        Some(word) if word.get_ref().trim().eq_ignore_ascii_case("slack") => Format::Slack,
        Some(word) => return Err((word.span(), "format must be \"json\" or \"slack\"".into())),
    };
    let secret = table.secret.filter(|secret| !secret.is_empty());
    if secret.is_none() && format == Format::Json {
        return Err(at_name("this webhook has no secret to sign with; add one, or set format = \"slack\""));
    }
    let per_minute = match table.max_requests_per_minute {
        None if format == Format::Slack => 6,
        None => 60,
        Some(most) if (1..=MAX_REQUESTS_PER_MINUTE).contains(most.get_ref()) => *most.get_ref(),
        Some(most) => {
            return Err((
                most.span(),
                format!("max_requests_per_minute must be 1 to {MAX_REQUESTS_PER_MINUTE}"),
            ));
        }
    };
    let selector = Selector {
        framework: table.framework.into(),
        role: table.role.into(),
        app: table.app.into(),
        executor: table.executor.into(),
        task: table.task.into(),
        run: table.run.into(),
        agent: table.agent.into(),
        label: table.label.into(),
    };
    crate::query::selector::check(&selector).map_err(|error| at_name(error.message()))?;
    let (kinds, causes) = (
        choices::<EventType>("events", "type", table.events)?,
        choices::<Cause>("cause", "cause", table.cause)?,
    );
    let only_failed = table.only_failed.unwrap_or(kinds.is_empty() && causes.is_empty());
    Ok(Webhook {
        client: client(table.ca_file, table.proxy)?,
        name: name.into_inner(),
        url,
        secret,
        format,
        filter: EventFilter {
            selection: Selection { selector, ..Selection::default() },
            kinds,
            causes,
            only_failed,
        },
        quotes_stderr: table.quote_stderr.unwrap_or(true),
        pause: Duration::from_secs(60) / per_minute,
    })
}

/// The values of a key that takes the words of a field of `WatchRunsRequest`.
fn choices<T: TryFrom<i32>>(
    key: &str,
    field: &str,
    words: Option<Spanned<Words>>,
) -> Result<Vec<T>, Mistake> {
    let Some(words) = words else { return Ok(Vec::new()) };
    let (span, mut choices) = (words.span(), Vec::new());
    for word in Vec::from(words.into_inner()) {
        let number = parse_enum_field::<WatchRunsRequest>(field, &word);
        choices.extend(T::try_from(number.map_err(|problem| (span.clone(), format!("{key}: {problem}")))?));
    }
    Ok(choices)
}

fn parse_url(key: &str, text: &Spanned<String>) -> Result<Url, Mistake> {
    let url = Url::parse(text.get_ref().trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| (text.span(), format!("{key} must be a URL that begins with https:// or http://")))
}

/// It follows no redirect and takes no proxy from the environment, so a request goes only where the file says.
fn client(ca_file: Option<Spanned<PathBuf>>, proxy: Option<Spanned<String>>) -> Result<Client, Mistake> {
    let roots = match ca_file {
        Some(path) => {
            secret_file::authorities(path.get_ref()).map_err(|error| (path.span(), error.to_string()))?
        }
        None => secret_file::system_authorities(),
    };
    let unusable = |error: &dyn std::error::Error| (0..0, format!("cannot make an HTTP client: {error}"));
    let tls = rustls::ClientConfig::builder_with_provider(secret_file::crypto().into())
        .with_safe_default_protocol_versions()
        .map_err(|error| unusable(&error))?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut builder = Client::builder()
        .tls_backend_preconfigured(tls)
        .redirect(reqwest::redirect::Policy::none())
        .no_proxy()
        .user_agent(concat!("sidelight/", env!("CARGO_PKG_VERSION")))
        .timeout(TIMEOUT);
    if let Some(proxy) = proxy {
        builder = builder
            .proxy(Proxy::all(parse_url("proxy", &proxy)?).map_err(|error| unusable(&error.without_url()))?);
    }
    builder.build().map_err(|error| unusable(&error))
}
