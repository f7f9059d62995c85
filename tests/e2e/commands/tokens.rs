//! `sidelight token`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::commands::support::{Outcome, finish, sidelight};

async fn token(folder: &Path, args: &str) -> Outcome {
    let mut command = sidelight("", &format!("token {args} --tokens tokens.toml"));
    finish(command.current_dir(folder).spawn().unwrap()).await
}

#[tokio::test]
async fn a_token_s_file_is_private_and_is_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, file) = (folder.path(), folder.path().join("a.token"));
    assert_eq!(token(folder, "a --rights push --out a.token").await.exited(0).stdout, "");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    let secret = fs::read_to_string(&file).unwrap();
    assert!(secret.starts_with("sdl_"), "{secret}");

    token(folder, "b --rights push --out a.token").await.exited(1);
    token(folder, "a --rights push --out again.token").await.exited(1);
    assert_eq!(fs::read_to_string(&file).unwrap(), secret);
    assert!(!folder.join("again.token").exists());
    assert_eq!(token(folder, "list").await.exited(0).stdout.lines().count(), 2);
}

#[tokio::test]
async fn revoking_takes_out_one_token_and_leaves_the_rest_as_written() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, file) = (folder.path(), folder.path().join("tokens.toml"));
    let table = |name: &str, digit: &str| {
        format!("[{name}]\r\nsha256 = '{}'\r\nrights = [\r\n  'usage',\r\n] # why\r\n", digit.repeat(64))
    };
    let [a, b, c] = [table("a", "1"), table("b", "2"), table("c", "3")];
    fs::write(&file, format!("\u{feff}# ours\r\n{a}\r\n{b}\r\n# of c\r\n{c}")).unwrap();
    token(folder, "revoke b").await.exited(0);
    assert_eq!(fs::read_to_string(&file).unwrap(), format!("\u{feff}# ours\r\n{a}\r\n# of c\r\n{c}"));
    assert!(token(folder, "revoke b").await.exited(1).stderr.contains("no token named"));

    token(folder, "list --rights output --only-role web").await.exited(0);
    token(folder, "revoke a").await.exited(0);
    let listed = token(folder, "list").await.exited(0).stdout;
    let rows: Vec<Vec<_>> = listed.lines().skip(1).map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows, [vec!["c", "usage"], vec!["list", "output", "role", "web"]]);
}

#[tokio::test]
async fn rights_in_the_environment_do_not_make_a_token_named_list() {
    let folder = tempfile::tempdir().unwrap();
    let run = |args: &str| {
        let mut command = sidelight("", &format!("token {args} --tokens tokens.toml"));
        finish(command.env("SIDELIGHT_RIGHTS", "usage").current_dir(folder.path()).spawn().unwrap())
    };
    run("a").await.exited(0);
    assert_eq!(run("list").await.exited(0).stdout.lines().count(), 2);
    run("revoke a").await.exited(0);
    assert_eq!(run("list").await.exited(0).stdout.lines().count(), 1);
}
