//! What must hold of any input to this crate's parsers. Each check panics if it does not.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use bytes::Bytes;

use super::recordio::Decoder;
use super::{Event, Masters, Snapshot, View, zookeeper};
use crate::address::{Address, Daemon};
use crate::agent::{Settings, State, parse_containers, parse_tasks};
use crate::json::Document;
use crate::layout::Sandbox;
use crate::{checkpoint, credentials};

pub(super) const CHECKPOINT_FILES: [&str; 6] =
    ["config", "pid", "termination", "framework.info", "task.info", "task.updates"];

/// The repair of JSON leaves valid JSON as it reads.
pub fn repair(input: &[u8]) {
    // A byte-order mark is not JSON, so it forces the repair.
    let repaired = Document::parse(["\u{feff}".as_bytes(), input].concat());
    if serde_json::from_slice::<serde_json::Value>(input).is_ok() {
        assert_eq!(format!("{:?}", repaired.unwrap()), format!("{:?}", Document::parse(input).unwrap()));
    }
}

pub fn agent_reply(input: &[u8]) {
    let Ok(reply) = Document::parse(input) else { return };
    // The settings include the flags.
    let _ = (Settings::parse(&reply), parse_containers(&reply), State::parse(&reply));
    for task in parse_tasks(&reply).unwrap_or_default() {
        let _ = (task.app(), task.ending().map(|status| status.exit_code()));
    }
}

pub fn master_reply(view: &mut View, input: &[u8]) {
    let Ok(reply) = Document::parse(input) else { return };
    view.apply(Event::parse(&reply));
    Snapshot::parse(&reply).into_iter().for_each(|summary| view.correct(summary));
}

/// The records of a stream, and whether it was sound.
pub(super) fn records(stream: &[u8], chunk_bytes: usize, limit: usize) -> (Vec<Bytes>, bool) {
    let (mut decoder, mut records) = (Decoder::new(limit), Vec::new());
    for chunk in stream.chunks(chunk_bytes) {
        decoder.push(chunk);
        loop {
            match decoder.next_record() {
                Ok(Some(record)) => records.push(record),
                Ok(None) => break,
                Err(_) => return (records, false),
            }
        }
    }
    (records, true)
}

/// A stream gives the same records however it is cut.
pub fn recordio(input: &[u8]) {
    assert_eq!(records(input, 1, 20), records(input, 4096, 20));
}

/// Gives the leader's node.
pub fn zookeeper_reply(input: &[u8]) -> Option<String> {
    let names = zookeeper::reply_body(Bytes::copy_from_slice(input)).and_then(zookeeper::child_names);
    zookeeper::leading_node(names.ok()?.into_iter())
}

/// Reads it as every file that an agent checkpoints, and says whether it was a container's `config`.
pub fn checkpoint_file(scratch: &Path, input: &[u8]) -> bool {
    let sandbox = Sandbox::new("a", "f", "e", "c").unwrap();
    let run = scratch.join(sandbox.checkpoints());
    if !run.exists() {
        fs::create_dir_all(run.join("tasks/t")).unwrap();
        for folder in [scratch, run.ancestors().nth(4).unwrap(), &run.join("tasks/t")] {
            CHECKPOINT_FILES
                .iter()
                .for_each(|name| symlink(scratch.join("input"), folder.join(name)).unwrap());
        }
    }
    fs::write(scratch.join("input"), input).unwrap();
    let _ = (
        checkpoint::exit(scratch),
        checkpoint::framework(scratch, &sandbox),
        checkpoint::tasks(scratch, &sandbox),
    );
    assert!(checkpoint::helper_pid(scratch).is_none_or(|(pid, _)| pid > 1));
    checkpoint::launch(scratch).is_some()
}

/// An address is refused or reads back as itself. Credentials and sandboxes' paths are read too.
pub fn setting(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = (Masters::parse(&text), zookeeper::leader_addresses(input), credentials::parse_login(&text));
    let _ = (Sandbox::from_path(Path::new(&*text)), crate::app::app_name(&text, &text, &Default::default()));
    if let Ok(address) = Address::parse(&text, Daemon::Agent) {
        let host = Address::parse(&address.url(""), Daemon::Agent).map(|again| again.host().to_owned());
        assert!(host.is_err() || host.unwrap() == address.host());
    }
}
