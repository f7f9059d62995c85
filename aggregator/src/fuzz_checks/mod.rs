//! What must hold of any input to this crate's parsers. Each check panics if it does not.

mod history;
mod output;

use sidelight_proto::v1::{GetHistoryRequest, ListRunsRequest, ReadOutputRequest};

pub use self::history::history_record;
pub use self::output::{cursor, segment};
use crate::api::access::token_file;
use crate::api::query;
use crate::model::{OutputPolicy, Right, paging};
use crate::store::fuzz_checks;

/// A query or a page token is read, or refused as the caller's mistake.
pub fn query(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let refusals = [
        query::parse::<ReadOutputRequest>(&text, &[]).err(),
        query::parse::<GetHistoryRequest>(&text, &[]).err(),
        query::parse::<ListRunsRequest>(&text, &[]).err(),
        paging::parse_token::<(i64, String)>(&text).err().map(tonic::Status::from),
    ];
    assert!(refusals.iter().flatten().all(|status| status.code() == tonic::Code::InvalidArgument));
}

/// A file of tokens, a right, a policy for output, or a store's URL.
pub fn setting(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = (token_file::parse(&text), text.parse::<Right>(), text.parse::<OutputPolicy>());
    fuzz_checks::url(&text);
}

#[test]
fn no_damaged_setting_causes_a_panic() {
    let token = format!("[[token]]\nname = \"a\"\nsha256 = \"{}\"\nrights = [\"usage\"]\n", "0f".repeat(32));
    let samples = [&token, "postgres://me:p%40ss@a,[::1]:7/db?sslmode=require&port=1,2", "on-demand"];
    sidelight_test_support::fuzz("settings", &samples, setting);
}
