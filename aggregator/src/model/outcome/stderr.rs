//! Finds the line of stderr that explains a failure, among what Mesos itself writes there.

use std::sync::LazyLock;

use regex::Regex;
use sidelight_proto::ingest::v1::TaskRecord;
use sidelight_proto::v1::{Cause, Outcome};

use super::{is_executor_s_fault, quotable};
use crate::model::run::Run;

/// How much of the end of stderr is searched.
pub(crate) const TAIL_BYTES: u32 = 16 << 10;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// The log lines of Mesos's executors and fetcher, and what its launcher and Docker's client print. A task
/// can use glog too, so those lines go by the source file that they name.
static CHATTER: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?x) ^[IWEF][0-9]{4,8}\ [0-9:.]+\ +[0-9]+\ (exec|executor|default_executor|fetcher|checker|checker_process
            |health_checker|process|logging|parse|docker|openssl|libevent_ssl_socket|http|resolver|systemd)\.[ch]pp:[0-9]+\]
        | ^(Marked\ '/'\ as\ rslave|Preparing\ rootfs\ at|Changing\ root\ to|Executing\ pre-exec\ command
            |Overwriting\ environment\ variable|Prepared\ mount|End\ fetcher\ log|Failed\ to\ synchronize\ with\ agent
            |WARNING:\ Logging\ before\ InitGoogleLogging|WARNING:\ Your\ kernel\ does\ not\ support
            |(See|Run)\ 'docker\ run\ --help')",
    )
});
/// What the health checker logs between these two is a check's output, and not the task's.
static CHECK_OUTPUT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?m)^.* Output of the .*check for task .*\n(?:(?:[^IWEF\n]|[IWEF][^0-9\n]).*\n|\n)*")
});
static FAILED_FETCH: LazyLock<Regex> = LazyLock::new(|| pattern(r"Failed to fetch '.*"));
static FAILED_CHECK: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"[A-Za-z]+ [Hh]ealth check for task '.*' failed: .*"));
static COLOUR: LazyLock<Regex> = LazyLock::new(|| pattern(r"\x1b\[[0-9;?]*[A-Za-z]"));
/// A URL's password and query, which often hold a secret.
static URL_SECRETS: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"(://)(?:[^\t\n '"]*@)?([^?\t\n '"]*)(?:\?[^\t\n '"]*)?"#));

/// Whether stderr can add to an outcome.
pub(crate) fn can_explain(outcome: &Outcome) -> bool {
    use Cause::{ExitCode, FetchFailed, HealthCheck, LaunchFailed, Signal, Unknown};
    outcome.failed
        && matches!(outcome.cause(), ExitCode | Signal | HealthCheck | FetchFailed | LaunchFailed | Unknown)
}

/// Whether the end of a run's stderr is about a task's end, and not about another task of its executor.
pub(crate) fn is_about(task: &TaskRecord, run: &Run) -> bool {
    run.ends_with(task) || is_executor_s_fault(task)
}

/// The line to quote from the end of stderr, or nothing.
pub(crate) fn evidence(cause: Cause, tail: &str) -> String {
    let text = COLOUR.replace_all(tail, "");
    let last = |pattern: &Regex| pattern.find_iter(&text).last().map(|found| found.as_str());
    let own = CHECK_OUTPUT.replace_all(&text, "");
    let line = match cause {
        Cause::FetchFailed => last(&FAILED_FETCH),
        // Mesos misreads a check's exit code as a wait status, and so names a signal that there never was.
        Cause::HealthCheck => {
            last(&FAILED_CHECK).and_then(|line| line.split(": Command terminated with").next())
        }
        _ => own.split(['\n', '\r']).rfind(|line| !line.trim().is_empty() && !CHATTER.is_match(line)),
    };
    quotable(&URL_SECRETS.replace_all(line.unwrap_or_default(), "$1$2"))
}

/// Adds the line that [`evidence`] has found to an outcome's sentence.
pub(crate) fn quote(outcome: &mut Outcome, line: &str) {
    if line.is_empty() || !can_explain(outcome) {
        return;
    }
    let sentence = outcome.summary.trim_end_matches('.');
    outcome.summary = match outcome.cause() {
        Cause::FetchFailed | Cause::HealthCheck => format!("{sentence}: {}.", line.trim_end_matches('.')),
        _ => format!("{sentence}; its last line on stderr was \"{line}\"."),
    };
}
