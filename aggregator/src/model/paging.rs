//! Page sizes and page tokens.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::CallError;

/// A page is cut short at this size, to stay below gRPC clients' default limit of 4 MiB.
pub(crate) const MAX_PAGE_BYTES: usize = 3 << 20;

/// The page size to use. As is usual for gRPC, a larger one than `max` is lowered and not refused.
pub(crate) fn size(asked: u32, default: usize, max: usize) -> usize {
    if asked == 0 { default } else { max.min(asked as usize) }
}

/// How many of the items fit in one page: at least one, if there is any.
pub(crate) fn fitting<'a, M: prost::Message + 'a>(
    items: impl IntoIterator<Item = &'a M>,
    size: usize,
) -> usize {
    let mut bytes = 0;
    let has_room = |item: &&M| {
        let first = bytes == 0;
        bytes += item.encoded_len() + 1;
        first || bytes <= MAX_PAGE_BYTES
    };
    items.into_iter().take(size).take_while(has_room).count()
}

/// Wraps the position where the next page begins.
pub(crate) fn token(position: &impl Serialize) -> String {
    URL_SAFE_NO_PAD.encode(serde_json::to_vec(position).unwrap_or_default())
}

/// Unwraps a token. An empty one is the first page.
pub(crate) fn parse_token<T: DeserializeOwned>(token: &str) -> Result<Option<T>, CallError> {
    if token.is_empty() {
        return Ok(None);
    }
    let position = URL_SAFE_NO_PAD.decode(token).ok().and_then(|json| serde_json::from_slice(&json).ok());
    position.map(Some).ok_or_else(|| {
        CallError::invalid_argument(
            "page_token is not one of this call's; pass next_page_token unchanged, or none",
        )
    })
}
