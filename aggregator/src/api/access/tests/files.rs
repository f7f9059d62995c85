use std::os::unix::fs::PermissionsExt;

use super::TokenFile;
use crate::api::access::token_file::{digest, parse, read};
use crate::api::access::{NewToken, add_token};
use crate::model::Right;

#[test]
fn a_made_token_is_kept_as_a_hash_and_read_however_the_file_is_saved() {
    let file = TokenFile::new();
    let secret = file.add(&[Right::Usage], |token| {
        (token.name, token.principals) = ("a.b \"c\"".into(), vec!["étl\\ops\n[x]".into()]);
    });
    let text = std::fs::read_to_string(file.path()).unwrap();
    assert!(!text.contains(&secret));
    assert_eq!(file.path().metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let resaved = format!("\u{feff}# ours\r\n{}", text.replace('\n', " \t\r\n").trim_end());
    std::fs::write(file.path(), resaved).unwrap();
    let second = file.add(&[Right::Push], |_| {});
    let entries = read(&file.path()).unwrap();
    assert_eq!(entries[&digest(&secret)].caller.token_scope().unwrap().principals, ["étl\\ops\n[x]"]);
    assert_eq!(entries[&digest(&second)].caller.rights, [Right::Push]);

    let again = NewToken { name: "a.b \"c\"".into(), rights: vec![Right::Usage], ..Default::default() };
    assert!(add_token(&file.path(), &again).unwrap_err().to_string().contains("choose another name"));
}

#[test]
fn a_mistake_names_the_file_line_and_key_and_no_secret() {
    let file = TokenFile::new();
    let start = format!("[a]\r\nsha256 = \"{}\"\r\n", digest("x"));
    for (rest, hint) in [
        ("rights = [\"read\"]", "line 3: token \"a\": rights: the rights are push"),
        ("rights = \"usage\"\nframeworks = [\"marathon\"]", "line 4: token \"a\": frameworks: no such key"),
        ("rights = \"usage\"\nroles = []", "line 4: token \"a\": roles: give"),
        ("rights = \"push\"\nroles = \"web\"", "line 1: token \"a\": pushing cannot be limited"),
        ("rights = [\"push\", \"output\"]\nhost = \"h\"", "host limits only pushing"),
        ("", "line 1: token \"a\": rights is missing"),
        (
            "rights = \"usage\"\n[b]\nsha256 = \"sdl_secret\"",
            "line 5: token \"b\": sha256: give the token's SHA-256",
        ),
        ("rights = usage", "line 3: rights: "),
        ("token = sdl_secret", "line 3"),
        ("sdl_secret", "line 3"),
    ] {
        std::fs::write(file.path(), format!("{start}{rest}")).unwrap();
        let message = read(&file.path()).err().unwrap().to_string();
        assert!(message.contains("tokens.toml, line") && message.contains(hint), "{message}");
        assert!(!message.contains("sdl_secret"), "{message}");
    }
}

#[test]
fn a_file_that_is_cut_short_holds_no_token_without_its_limits() {
    let file = TokenFile::new();
    file.add(&[Right::Output], |token| token.principals = vec!["etl".into()]);
    let text = std::fs::read_to_string(file.path()).unwrap();
    for length in 0..text.trim_end().len() {
        assert!(
            parse(&text[..length]).is_err() || parse(&text[..length]).is_ok_and(|entries| entries.is_empty())
        );
    }
    assert_eq!(parse(&text).ok().unwrap().len(), 1);
}

#[test]
fn a_damaged_file_never_panics_or_widens_a_token() {
    let text = format!("[a]\nsha256 = \"{}\"\nrights = [\"usage\"]\nroles = [\"web\"]\n", digest("x"));
    let mut random = fastrand::Rng::with_seed(7);
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut bytes = text.clone().into_bytes();
        let at = random.usize(..bytes.len());
        bytes[at] = *random.choice(b"[]\"'=,.\\\n {}x\xc3").unwrap();
        for entry in parse(&String::from_utf8_lossy(&bytes)).iter().flat_map(|entries| entries.values()) {
            assert!(entry.caller.rights == [Right::Usage] && entry.caller.token_scope().is_some());
            accepted += 1;
        }
    }
    assert!(accepted > 0);
}
