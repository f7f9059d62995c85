-- What format 6 adds: filters for searching output. Aggregators of format 1 go on writing beside it.

-- Compaction has been through the blocks up to this number.
CREATE TABLE output_compaction (compacted_sequence INTEGER NOT NULL) STRICT;
INSERT INTO output_compaction VALUES (0);

-- One row for each segment that compaction has written. A row whose segment has gone means nothing.
CREATE TABLE output_filters (
    last_sequence INTEGER PRIMARY KEY,
    oldest_ms INTEGER NOT NULL,
    newest_ms INTEGER NOT NULL,
    grams BLOB NOT NULL
) STRICT;
