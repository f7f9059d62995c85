//! No stored record of history may cause a panic, even if its checksum is right.

use crate::codec::packing::pack_encoded;
use crate::codec::series::{Hour, StoredHour};
use crate::codec::{BlockMeta, FrameworkSums, framework_sums, history_block, interval_log};
use crate::model::{DAY_MS, Tier};

/// Reads it as the content of every kind of record.
pub fn history_record(input: &[u8]) {
    let _ = interval_log::read(&[input, &crc32fast::hash(input).to_le_bytes()].concat());
    let _ = history_block::chunks(input);
    let record = pack_encoded(input).unwrap();
    let _ = history_block::chunks(&record).map(|chunks| history_block::adjacent(&chunks).count());
    for tier in [Tier::Samples, Tier::Minutes] {
        let (name, span) = (String::new(), 0..0);
        let _ = BlockMeta { name, tier, rolled: false, span, written_ms: 0, agents: 0..=0, bytes: 0 }
            .unpack(&record);
    }
    for share in framework_sums::unpack(&record).unwrap_or_default() {
        let _ = FrameworkSums::default().add_share(&share, &(0..DAY_MS));
    }
    Hour::unpack(&StoredHour { slots: Some(record.clone()), summary: Some(record), additions: Vec::new() });
}

#[test]
fn no_damaged_record_with_a_right_checksum_causes_a_panic() {
    use prost::Message;

    use crate::codec::series::Slots;
    use crate::model::amounts::Amounts;

    let mut slots = Slots::default();
    (1..4).for_each(|slot| slots.add(slot * 10_000, Amounts { present_ms: 9000, ..Amounts::default() }));
    let packed = slots.pack().unwrap();
    let samples = [zstd::decode_all(&packed[5..]).unwrap(), slots.to_table().encode_to_vec()];
    sidelight_test_support::fuzz("stored", &samples, history_record);
}

#[test]
fn a_table_that_claims_billions_of_rows_or_an_impossible_time_is_damaged() {
    use prost::Message;

    use crate::codec::packing::Table;
    use crate::codec::series::Slots;

    let billions = Table::decode(&b"\x08\xd7\xab\xff\xdb\x8e\x2f"[..]).unwrap();
    let far_off = Table::new(&[[u64::MAX >> 2; 1 + crate::model::amounts::Amounts::COLUMNS]]);
    assert!(Slots::from_table(&billions).is_err() && Slots::from_table(&far_off).is_err());
}
