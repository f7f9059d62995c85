use std::fs;

use futures_util::future::join_all;
use sidelight_test_support::required;
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;

async fn text(store: &Store, sql: &'static str) -> String {
    store.write(move |db| db.query_row(sql, [], |row| row.get(0))).await.unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn several_that_start_at_once_make_one_store() {
    let config = fresh();
    let stores = join_all((0..4).map(|_| open(&config))).await;
    assert!(stores.iter().all(|store| store.id() == stores[0].id() && !store.id().is_empty()));
    assert_eq!(stores[0].count_rows("store, shared_store, output_state").await, 1);
    assert_eq!(text(&stores[0], "SELECT current_setting('synchronous_commit')").await, "on");
    assert_eq!(text(&stores[0], "SELECT coalesce(current_setting('jit', true), 'off')").await, "off");
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_database_takes_no_bucket_but_its_own() {
    let (ours, theirs, unused) = (fresh(), fresh(), fresh());
    let (store, _theirs) = (open(&ours).await, open(&theirs).await);
    let mixed = |store: &SharedStore, blocks: &SharedStore| SharedStore::new(&store.store, &blocks.blocks);
    assert!(refusal(&mixed(&ours, &theirs)).await.contains("another database"));
    assert!(refusal(&mixed(&unused, &theirs)).await.contains("another database"));
    assert!(refusal(&mixed(&ours, &unused)).await.contains("first used with"));
    store.blocks().put("output", vec![1]).await.unwrap();
    store.blocks().delete("sidelight-store").await.unwrap();
    assert!(refusal(&mixed(&unused, &ours)).await.contains("an empty prefix"));
    let no_bucket = unused.blocks.replace("@sidelight/", "@no-such-bucket/");
    assert!(refusal(&SharedStore::new(&unused.store, no_bucket)).await.contains("make the bucket"));
    open(&unused).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_newer_format_or_a_strange_schema_is_refused() {
    let config = fresh();
    let store = open(&config).await;
    store.run_sql("UPDATE shared_store SET format = 999").await;
    assert!(refusal(&config).await.contains("upgrade Sidelight"));
    assert!(add_framework(&store, "a").await.unwrap_err().to_string().contains("restart it"));

    let config = fresh();
    open(&config).await.run_sql("DROP TABLE shared_store").await;
    assert!(refusal(&config).await.contains("not Sidelight's"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn a_password_may_be_in_a_file_and_a_wrong_one_is_not_repeated() {
    let config = fresh();
    let (password, file) = (between(&config.store, "sidelight:", "@"), NamedTempFile::new().unwrap());
    let mut from_file =
        SharedStore::new(config.store.replace(&format!("sidelight:{password}"), "scram"), &config.blocks);
    from_file.password_file = Some(file.path().into());
    fs::write(&file, format!("#é{password}\r\n")).unwrap();
    open(&config).await;
    open(&from_file).await;
    let wrong = |url: &str| url.replace(password, "hunter22");
    for (store, blocks, hint) in [
        (wrong(&config.store), config.blocks.clone(), "password authentication failed"),
        (config.store.clone(), wrong(&config.blocks), "check the credentials"),
    ] {
        let message = refusal(&SharedStore::new(store, blocks)).await;
        assert!(
            message.contains(hint) && !message.contains("hunter22") && !message.contains(password),
            "{message}"
        );
    }
}

#[tokio::test]
async fn a_server_that_is_too_old_is_named_as_such() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let store = format!("postgres://me@{}/db?sslmode=disable", listener.local_addr().unwrap());
    // It lets anybody in, and answers the one query that asks whether it is read-only.
    let login: [(u8, &[u8]); 3] = [(b'R', &[0; 4]), (b'S', b"server_version\09.6.24\0"), (b'Z', b"I")];
    let column = [&b"\0\x01c\0"[..], &[0; 18]].concat();
    let answer: [(u8, &[u8]); 4] =
        [(b'T', &column), (b'D', b"\0\x01\0\0\0\x03off"), (b'C', b"SHOW\0"), (b'Z', b"I")];
    let serve = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        for messages in [&login[..], &answer] {
            assert_ne!(socket.read(&mut [0; 1024]).await.unwrap(), 0);
            for (kind, body) in messages {
                let length = (body.len() as u32 + 4).to_be_bytes();
                socket.write_all(&[&[*kind], &length[..], body].concat()).await.unwrap();
            }
        }
        socket
    };
    let config = SharedStore::new(store, "s3://id:secret@bucket?endpoint=http://127.0.0.1:1");
    let (message, _socket) = tokio::join!(refusal(&config), serve);
    assert!(message.contains("PostgreSQL 9.6.24") && message.contains("10 or later"), "{message}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn hosts_that_refuse_or_hang_are_passed_over() {
    let mut config = fresh();
    let (closing, silent) = (
        relay::Relay::to(between(&config.store, "@", "/")).await,
        std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    closing.set(relay::Fault::Down);
    config.store =
        config.store.replace('@', &format!("@{},{},", closing.address, silent.local_addr().unwrap()));
    config.store += "&connect_timeout=3";
    assert_eq!(open(&config).await.count_rows("store").await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL and S3"]
async fn tls_checks_what_each_mode_promises() {
    let plain = fresh();
    let (ca, s3) = (required("SIDELIGHT_TEST_CA"), required("SIDELIGHT_TEST_S3_TLS"));
    let stranger = NamedTempFile::new().unwrap();
    fs::write(&stranger, rcgen::generate_simple_self_signed(["other".to_owned()]).unwrap().cert.pem())
        .unwrap();
    let stranger = stranger.path().to_str().unwrap();
    let blocks = |ca: &str| {
        plain.blocks.replace(between(&plain.blocks, "endpoint=", "&"), &format!("{s3}&ca_file={ca}"))
    };

    // The certificate names 127.0.0.1 alone.
    for (host, mode, roots, outcome) in [
        ("127.0.0.1", "verify-full", &*ca, Ok("true")),
        ("localhost", "verify-full", &ca, Err("not valid for name")),
        ("localhost", "verify-ca", &ca, Ok("true")),
        ("127.0.0.1", "verify-ca", stranger, Err("UnknownIssuer")),
        ("127.0.0.1", "require", stranger, Err("UnknownIssuer")),
        ("localhost", "require", "", Ok("true")),
        ("127.0.0.1", "prefer", "", Ok("true")),
        ("127.0.0.1", "allow", "", Ok("false")),
    ] {
        let store =
            plain.store.replace("127.0.0.1", host).replace("disable", &format!("{mode}&sslrootcert={roots}"));
        let config = SharedStore::new(store, blocks(&ca));
        let is_encrypted = "SELECT CAST(ssl AS TEXT) FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
        match outcome {
            Ok(expected) => assert_eq!(text(&open(&config).await, is_encrypted).await, expected, "{mode}"),
            Err(hint) => {
                let message = refusal(&config).await;
                assert!(message.contains(hint), "{mode}: {message}");
            }
        }
    }
    let store = open(&SharedStore::new(&plain.store, blocks(&ca))).await;
    let block = store.blocks().put("output", b"secret".to_vec()).await.unwrap();
    assert_eq!(store.blocks().read(&block, 1, 3).await.unwrap(), b"ecr");
    assert!(refusal(&SharedStore::new(&plain.store, blocks(stranger))).await.contains("ca_file"));
}
