//! Takes out of a name the parts that change with each run.

use std::sync::LazyLock;

use regex::Regex;

/// Stands for a part that has been taken out.
const HOLE: char = '\0';
const SEPARATORS: [char; 9] = [' ', '-', '_', '.', ':', '/', '#', '@', '|'];

/// A UUID; a date, with or without a time; and `HOST:PORT` as a later word.
static COMPOUND_IDS: LazyLock<Regex> = LazyLock::new(|| {
    let uuid = "[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}";
    let time = r"[T_ -][0-9]{2}[:.-]?[0-9]{2}(?:[:.-]?[0-9]{2}(?:\.[0-9]+)?)?(?:Z|[+-][0-9]{2}:?[0-9]{2})?";
    let address = " [[:alnum:].-]+:[0-9]{2,5}(?: |$)";
    Regex::new(&format!("{uuid}|20[0-9]{{2}}-[01][0-9]-[0-3][0-9](?:{time})?|{address}"))
        .expect("it is valid")
});

/// The name without ids, times and addresses. A short number stays, as `redis-6379` and `redis-6380` are two apps.
pub(crate) fn without_ids(name: &str) -> String {
    let marked = COMPOUND_IDS.replace_all(name, |found: &regex::Captures| {
        let space = |is_there: bool| if is_there { " " } else { "" };
        format!("{}{HOLE}{}", space(found[0].starts_with(' ')), space(found[0].ends_with(' ')))
    });
    let (mut kept, mut has_lost) = (String::new(), false);
    for piece in marked.split_inclusive(|letter: char| !letter.is_alphanumeric() && letter != HOLE) {
        let word = piece.trim_end_matches(|letter: char| !letter.is_alphanumeric() && letter != HOLE);
        let after = &piece[word.len()..];
        if !word.contains(HOLE) && !is_id(word) {
            kept += piece;
            continue;
        }
        has_lost = true;
        let stem =
            word.split(|letter: char| letter == HOLE || letter.is_ascii_digit()).next().unwrap_or_default();
        // `backup20240102` is a backup, and `3f2b1c9e` nothing.
        if stem.chars().any(|letter| !letter.is_ascii_hexdigit()) {
            kept.extend([stem, after]);
        } else if !after.starts_with(SEPARATORS) {
            kept = kept.trim_end_matches(SEPARATORS).to_owned() + after;
        }
    }
    if !has_lost {
        return kept;
    }
    kept.replace("()", "").replace("[]", "").trim_end_matches(SEPARATORS).to_owned()
}

/// Six digits in a row, or a hash.
fn is_id(word: &str) -> bool {
    let is_hash = word.len() >= 8
        && word.bytes().all(|byte| byte.is_ascii_hexdigit())
        && word.bytes().any(|byte| byte.is_ascii_digit());
    is_hash || word.split(|letter: char| !letter.is_ascii_digit()).any(|digits| digits.len() >= 6)
}

/// The name without a last number that counts its tasks: one after a space or `#`, or the task's own id.
pub(super) fn without_counter<'a>(name: &'a str, task_id: &str) -> &'a str {
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let counter = &name[stem.len()..];
    let is_counter = !counter.is_empty()
        && (stem.ends_with([' ', '#']) || counter == task_id && stem.ends_with(SEPARATORS));
    if is_counter { stem.trim_end_matches(SEPARATORS) } else { name }
}

/// Reads `group_job_20240102030001Kq7Zp.UUID`, which is a run of Metronome's job `group.job`.
pub(super) fn metronome_job(task_id: &str) -> Option<String> {
    let (job, run) = task_id.split_once('.')?.0.rsplit_once('_')?;
    let (time, random) = run.split_at_checked(14)?;
    let is_run = time.bytes().all(|byte| byte.is_ascii_digit())
        && random.len() == 5
        && random.bytes().all(|byte| byte.is_ascii_alphanumeric());
    (is_run && !job.is_empty()).then(|| job.replace('_', "."))
}

/// Reads `NAME-COUNTER-SECONDS`, the id of a Storm topology, which is also that of its executors.
pub(super) fn storm_topology(executor_id: &str) -> Option<&str> {
    let mut parts = executor_id.rsplitn(3, '-');
    let (seconds, counter) = (parts.next()?, parts.next()?);
    (seconds.len() == 10 && [seconds, counter].iter().all(|it| it.parse::<u64>().is_ok()))
        .then(|| parts.next())?
}
