//! Whatever a task puts in its sandbox, nothing from outside is read and nothing hangs.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use sidelight_proto::v1::GapReason;
use tonic::Code;

use super::logger::append;
use super::requests::{ask, code, list, read};
use super::rig::{RUN, Rig, record};
use super::store::{Piece, data};
use crate::sandbox::{self, Directory, OpenError};

const REFUSED: Piece = Piece::Gap(GapReason::Unreadable, None);

/// A sandbox, and a directory outside it whose `stdout` is a secret.
fn beside_a_secret() -> (Rig, PathBuf, PathBuf) {
    let mut rig = Rig::new();
    rig.config.sandbox_access = true;
    rig.config.archive = vec!["*/stdout".parse().unwrap()];
    let (sandbox, outside) = (rig.launch(RUN), rig.work_dir.path().join("outside"));
    fs::create_dir(&outside).unwrap();
    append(&outside.join("stdout"), "secret");
    (rig, sandbox, outside)
}

fn open(rig: &Rig) -> Directory {
    Directory::sandbox(rig.work_dir.path(), &rig.notices[0].sandbox).unwrap()
}

fn plant(kind: &str, secret: &Path, at: &Path) -> std::io::Result<()> {
    let node = |kind| Ok(mknodat(CWD, at, kind, Mode::RUSR, 0)?);
    match kind {
        "symlink" => symlink(secret, at),
        "hard link" => fs::hard_link(secret, at),
        "directory" => fs::create_dir(at),
        "FIFO" => node(FileType::Fifo),
        "socket" => node(FileType::Socket),
        // Number 0 is no device's, and needs no privilege since Linux 5.8.
        _ => node(FileType::CharacterDevice),
    }
}

#[test]
fn nothing_but_a_plain_file_is_read_under_any_name_that_is_followed() {
    assert_never_read(&["symlink", "hard link", "directory", "FIFO", "socket"]);
}

#[test]
#[ignore = "needs the right to make device nodes"]
fn no_device_is_read_under_any_name_that_is_followed() {
    assert_never_read(&["device"]);
}

fn assert_never_read(kinds: &[&str]) {
    for kind in kinds {
        let (mut rig, sandbox, outside) = beside_a_secret();
        let names = [
            "stdout",
            "stdout.1",
            "stdout.2.gz",
            "stdout.logrotate.conf",
            "stderr.1",
            "stderr.logrotate.conf",
        ];
        for name in names {
            plant(kind, &outside.join("stdout"), &sandbox.join(name)).expect(kind);
        }
        append(&sandbox.join("stderr"), "its own");
        rig.settle();
        assert_eq!(rig.finding_codes(), ["output-unsafe"], "{kind}");
        assert_eq!(code(&ask(&rig, RUN, "stdout", read())), Code::PermissionDenied, "{kind}");
        assert_eq!(rig.finish(), [REFUSED], "{kind}");
        assert_eq!(rig.store.find(RUN, "stderr").unwrap().pieces, [data("its own")], "{kind}");
        assert_eq!(rig.finding_codes(), [""; 0]);
    }
}

#[test]
fn a_file_swapped_for_a_link_in_mid_run_is_not_read() {
    let (mut rig, sandbox, outside) = beside_a_secret();
    append(&sandbox.join("stdout"), "its own");
    rig.settle();
    symlink(outside.join("stdout"), sandbox.join("link")).unwrap();
    fs::rename(sandbox.join("link"), sandbox.join("stdout")).unwrap();
    assert_eq!(rig.finish(), [data("its own"), REFUSED]);
}

#[test]
fn a_file_swapped_between_the_check_and_the_open_is_still_the_checked_one() {
    let (rig, sandbox, outside) = beside_a_secret();
    append(&sandbox.join("stdout"), "its own");
    let checked = open(&rig).file("stdout").unwrap();
    fs::remove_file(sandbox.join("stdout")).unwrap();
    symlink(outside.join("stdout"), sandbox.join("stdout")).unwrap();
    assert_eq!(std::io::read_to_string(checked.open().unwrap()).unwrap(), "its own");
}

#[test]
fn a_nested_sandbox_swapped_for_a_link_is_not_entered() {
    for swapped in ["containers", "containers/stdout"] {
        let (mut rig, sandbox, outside) = beside_a_secret();
        // Under either link, the nested run's path would end at a secret.
        fs::create_dir_all(outside.join("deeper/stdout")).unwrap();
        append(&outside.join("deeper/stdout/stdout"), "secret");
        rig.launch("run/stdout");
        rig.settle();
        fs::rename(sandbox.join(swapped), sandbox.join("aside")).unwrap();
        let target = if swapped == "containers" { outside.join("deeper") } else { outside };
        symlink(target, sandbox.join(swapped)).unwrap();
        assert_eq!(fs::read(sandbox.join("containers/stdout/stdout")).unwrap(), b"secret");
        assert_eq!(code(&ask(&rig, "run/stdout", "stdout", read())), Code::PermissionDenied);
        rig.kill_sidecar();
        rig.settle();
        assert_eq!(rig.store.find("stdout", "stdout").unwrap().pieces, [REFUSED]);
    }
}

#[test]
fn no_path_or_id_leads_out_of_the_sandbox() {
    let (mut rig, sandbox, outside) = beside_a_secret();
    symlink(&outside, sandbox.join("volume")).unwrap();
    let climb = format!("{}outside", "../".repeat(8));
    assert!(sandbox.join(&climb).is_dir());
    for directory in ["volume", &climb, outside.to_str().unwrap(), "..", "nul\0", &"a/".repeat(3000)] {
        assert_eq!(code(&ask(&rig, RUN, &format!("{directory}/stdout"), read())), Code::PermissionDenied);
        assert_eq!(code(&ask(&rig, RUN, directory, list())), Code::PermissionDenied);
    }
    for id in ["..", "a/b", "", "latest"] {
        let run = sidelight_proto::ingest::v1::RunRecord { container_id: id.into(), ..record(RUN) };
        assert!(matches!(sandbox::locate(rig.work_dir.path(), &run), Err(OpenError::Unsafe(_))), "{id}");
    }
    rig.finish();
    assert_eq!(rig.store.streams.len(), 2, "the search for archived files went through the link");
}

#[test]
fn what_is_private_to_another_user_is_not_read() {
    let (rig, sandbox, _) = beside_a_secret();
    fs::create_dir(sandbox.join("locked")).unwrap();
    ["private", "public"].iter().for_each(|name| append(&sandbox.join(name), ""));
    for (name, mode) in [("locked", 0o700), ("private", 0o640), ("public", 0o644)] {
        fs::set_permissions(sandbox.join(name), Permissions::from_mode(mode)).unwrap();
    }
    let owner = sandbox.metadata().unwrap().uid();
    let allowed = |user| {
        let mut directory = open(&rig);
        directory.user = user;
        [
            directory.child("locked".as_ref()).is_ok(),
            directory.file("private").is_ok(),
            directory.file("public").is_ok(),
        ]
    };
    assert_eq!(allowed(owner), [true, true, true]);
    assert_eq!(allowed(owner + 1), [false, false, true]);
}

#[test]
fn a_gzip_file_that_unpacks_to_nothing_is_given_up() {
    let (mut rig, sandbox, _) = beside_a_secret();
    let empty = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()).finish().unwrap();
    let (header, end) = empty.split_at(10);
    let empty_blocks = b"\x00\x00\x00\xff\xff".repeat(400_000);
    append(&sandbox.join("stdout.1.gz"), [header, &empty_blocks, end].concat());
    append(&sandbox.join("stdout.logrotate.conf"), "rotate 5");
    append(&sandbox.join("stdout"), "its own");
    assert_eq!(rig.finish(), [REFUSED, data("its own")]);
}

#[test]
fn a_file_that_the_sidecar_may_not_read_is_a_finding_and_at_the_end_a_gap() {
    // Root would read everything. Capabilities belong to a thread, and the rig does its work on this one.
    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH;
    set_capabilities(None, sets).unwrap();
    let (mut rig, sandbox, _) = beside_a_secret();
    let set_mode =
        |name, mode| fs::set_permissions(sandbox.join(name), Permissions::from_mode(mode)).unwrap();
    for name in ["stdout", "stderr"] {
        append(&sandbox.join(name), "its own");
        set_mode(name, 0o200);
    }
    rig.settle();
    assert_eq!(rig.finding_codes(), ["output-unreadable"; 2]);
    set_mode("stderr", 0o600);
    assert_eq!(rig.finish(), [REFUSED]);
    assert_eq!(rig.store.find(RUN, "stderr").unwrap().pieces, [data("its own")]);
}

/// Runs itself again in a mount namespace of its own.
#[test]
#[ignore = "needs unshare, mount and user namespaces"]
fn no_mount_is_crossed_with_openat2_or_without() {
    const INSIDE: &str = "SIDELIGHT_TEST_IN_NAMESPACE";
    if std::env::var_os(INSIDE).is_none() {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount"]).arg(std::env::current_exe().unwrap());
        let output = unshare.args(["--ignored", "no_mount_is_crossed"]).env(INSIDE, "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
    let (mut rig, sandbox, outside) = beside_a_secret();
    fs::create_dir(sandbox.join("volume")).unwrap();
    ["stdout", "plain"].iter().for_each(|name| append(&sandbox.join(name), ""));
    let mounts = [(outside.clone(), "volume"), (outside.join("stdout"), "stdout")];
    for (source, name) in &mounts {
        assert!(
            Command::new("mount")
                .arg("--bind")
                .args([source, &sandbox.join(name)])
                .status()
                .unwrap()
                .success()
        );
        assert!(matches!(open(&rig).pin_without_openat2(name.as_ref()), Err(OpenError::Unsafe(_))));
    }
    for (name, is_mount) in [("volume", true), ("stdout", true), ("plain", false)] {
        let file = fs::File::open(sandbox.join(name)).unwrap();
        assert_eq!(crate::sandbox::is_listed_as_mount(&file).unwrap(), is_mount, "{name}");
    }
    assert!(open(&rig).pin_without_openat2("plain".as_ref()).is_ok());
    assert_eq!(code(&ask(&rig, RUN, "volume/stdout", read())), Code::PermissionDenied);
    assert_eq!(code(&ask(&rig, RUN, "volume", list())), Code::PermissionDenied);
    assert_eq!(rig.finish(), [REFUSED]);
    assert_eq!(rig.store.streams.len(), 2);
    for (_, name) in mounts {
        assert!(Command::new("umount").arg(sandbox.join(name)).status().unwrap().success());
    }
}

#[test]
fn a_search_for_a_nested_sandbox_that_is_cut_short_does_not_call_it_gone() {
    let mut rig = Rig::new();
    let nested = rig.launch(RUN).join("containers");
    let mut run = rig.notices[0].record.clone();
    (run.parent_container_id, run.container_id) = (RUN.into(), "deep".into());
    assert!(sandbox::locate_for_certain(rig.work_dir.path(), &run).is_ok());
    // Every name counts against the limit, and links are the cheapest to make.
    fs::create_dir(&nested).unwrap();
    append(&nested.join("0"), "");
    for child in 1..sandbox::MAX_NESTED_SEARCH {
        fs::hard_link(nested.join("0"), nested.join(child.to_string())).unwrap();
    }
    assert!(matches!(sandbox::locate_for_certain(rig.work_dir.path(), &run), Err(OpenError::Unsafe(_))));
}
