//! The stored formats.

pub(crate) mod detail_rows;
pub(crate) mod framework_sums;
pub(crate) mod history_block;
pub(crate) mod interval_log;
pub(crate) mod output_block;
pub(crate) mod output_entry;
pub(crate) mod output_filter;
pub(crate) mod output_passage;
pub(crate) mod packing;
pub(crate) mod progress;
pub(crate) mod series;
pub(crate) mod usage_change;
mod varint;
mod version;

pub(crate) use self::framework_sums::FrameworkSums;
pub(crate) use self::history_block::{BlockMeta, RunId, UnwrittenBlock};
pub(crate) use self::output_block::{BLOCK_KIND, Segment};
pub(crate) use self::output_entry::{Entry, MAX_DATA_BYTES, PAGE_BYTES, Piece, SMALL_BYTES};
pub(crate) use self::progress::Progress;
pub(crate) use self::series::{Additions, NewAdditions, Series, Summary};
