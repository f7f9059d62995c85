//! No URL of a store may cause a panic.

use super::sql::postgres::Address;

pub(crate) fn url(text: &str) {
    let _ = Address::parse(text, None, &|_| None).map(|address| address.to_string());
}
