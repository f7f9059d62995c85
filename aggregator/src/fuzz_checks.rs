//! What must hold of any input to this crate's parsers. Each check panics if it does not.

use sidelight_proto::v1::{GetHistoryRequest, ListRunsRequest, ReadOutputRequest};

pub use crate::history::fuzz_checks::history_record;
pub use crate::output::fuzz_checks::{cursor, segment};
use crate::server::query;
use crate::{OutputPolicy, Right, access, paging, store};

/// A query or a page token is read, or refused as the caller's mistake.
pub fn query(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let refusals = [
        query::parse::<ReadOutputRequest>(&text, &[]).err(),
        query::parse::<GetHistoryRequest>(&text, &[]).err(),
        query::parse::<ListRunsRequest>(&text, &[]).err(),
        paging::place::<(i64, String)>(&text).err(),
    ];
    assert!(refusals.iter().flatten().all(|status| status.code() == tonic::Code::InvalidArgument));
}

/// A file of tokens, a right, a policy for output, or a store's URL.
pub fn setting(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = (access::token_file::parse(&text), text.parse::<Right>(), text.parse::<OutputPolicy>());
    store::fuzz_checks::url(&text);
}

#[test]
fn no_damaged_setting_causes_a_panic() {
    let token = format!("[[token]]\nname = \"a\"\nsha256 = \"{}\"\nrights = [\"usage\"]\n", "0f".repeat(32));
    let samples = [&token, "postgres://me:p%40ss@a,[::1]:7/db?sslmode=require&port=1,2", "on-demand"];
    crate::fuzz::fuzz("settings", &samples, setting);
}
