//! Everything that Mesos writes, from the recording and damaged at random.

use super::*;
use crate::master::fuzz_checks as check;
use sidelight_test_support::fuzz;

#[test]
fn repair_leaves_valid_json_as_it_reads() {
    let sample = r#"{"a": [1.5, "NaN \" inf", {"b\\": "\u00e9\n"}], "Infinity": null}"#;
    fuzz("mesos_json", &[sample, "{\"a\": [NaN, -inf, \"raw\ttab\"]}"], check::repair);
}

#[test]
fn no_agent_reply_causes_a_panic() {
    let samples = [
        "frames/04/agent-posix/state.json",
        "frames/04/agent-cgroups/get-containers.json",
        "agent-posix/get-state.json",
    ];
    fuzz("mesos_json", &samples.map(recorded), check::agent_reply);
}

#[test]
fn a_stream_gives_the_same_records_however_it_is_cut() {
    fuzz("mesos_binary", &["3\na\nb0\n12\n1234567890122\n{}"], check::recordio);
}

#[test]
fn no_reply_of_zookeeper_causes_a_panic() {
    let sample = [&[0; 16][..], b"\0\0\0\x02\0\0\0\x0bjson.info_7\0\0\0\x0bjson.info_3"].concat();
    assert_eq!(check::zookeeper_reply(&sample).unwrap(), "json.info_3");
    fuzz("mesos_binary", &[sample], |input| drop(check::zookeeper_reply(input)));
}

#[test]
fn no_master_reply_or_event_causes_a_panic() {
    let (mut samples, _) = check::records(recorded("master/subscribe.recordio"), 4096, 1 << 20);
    samples.push(recorded("frames/04/master/state-summary.json").into());
    let mut view = View::default();
    fuzz("mesos_json", &samples, |input| check::master_reply(&mut view, input));
}

#[test]
fn no_checkpoint_file_causes_a_panic() {
    let mut tree = tar::Archive::new(flate2::read::GzDecoder::new(recorded("tree-running.tar.gz")));
    let mut samples = Vec::new();
    for mut entry in tree.entries().unwrap().map(Result::unwrap) {
        if check::CHECKPOINT_FILES.iter().any(|name| entry.path().unwrap().ends_with(name)) {
            samples.push(Vec::new());
            entry.read_to_end(samples.last_mut().unwrap()).unwrap();
        }
    }
    let (dir, mut launches) = (tempfile::tempdir().unwrap(), 0);
    fuzz("mesos_binary", &samples, |input| {
        launches += usize::from(check::checkpoint_file(dir.path(), input))
    });
    assert!(launches > 0);
}

#[test]
fn an_address_is_refused_or_reads_back_as_itself() {
    let samples = [
        "slave(1)@10.0.0.1:5051",
        "https://[::1]:5050/prefix/",
        "zk://user:secret@one:2181,two/mesos",
        "one:5050, two",
        r#"{"address": {"hostname": "box", "ip": "10.0.0.1", "port": 5050}}"#,
        r#"{"credentials": [{"principal": "me", "secret": "word"}]}"#,
        "slaves/a/frameworks/f/executors/web.3f2b5a77-1c2d-11ee-8c99-0242ac120002/runs/c",
    ];
    fuzz("settings", &samples, check::setting);
}
