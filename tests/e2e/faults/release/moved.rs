//! Items that have moved to another crate. `cargo-semver-checks` passes over them, as they are hidden from the docs.

use sidelight_proto::process::{cpu_seconds, resident_bytes};
use sidelight_proto::reload::Reloaded;
use sidelight_proto::secret_file::{
    FileError, authorities, certificates, crypto, one_line, private_key, text,
};

#[test]
fn what_has_left_the_proto_crate_works_under_its_old_path() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "secret\n").unwrap();
    let path = file.path().to_owned();
    let token = Reloaded::load(vec![path.clone()], Box::new(move || one_line(&path, "the token"))).unwrap();
    assert_eq!(*token.current(), "secret");
    assert!(token.reload().is_none() && token.failure().is_none());

    let path = file.path();
    assert_eq!(text(path).unwrap().trim_end(), "secret");
    assert!(certificates(path).is_err() && authorities(path).is_err() && private_key(path).is_err());
    assert!(FileError::new(path, Some(1), "wrong").to_string().contains("wrong"));
    assert!(!crypto().cipher_suites.is_empty() && cpu_seconds() >= 0.0 && resident_bytes() > Some(0));
}
