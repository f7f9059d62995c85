-- What format 5 adds: usage by account, for chargeback. Aggregators of format 1 go on writing beside it.

-- 1 once the block's usage is in `cost_sums`. Until then it is -1, or 0 for a block of samples. A coarser
-- block with 0 was rolled up from others, which are counted in its place.
ALTER TABLE history_blocks ADD COLUMN costed INTEGER NOT NULL DEFAULT 0;
UPDATE history_blocks SET costed = CASE WHEN rolled = 1 THEN 1 ELSE -1 END;

CREATE TABLE cost_accounts (
    -- A hash of `account`.
    account_id INTEGER PRIMARY KEY,
    framework_id TEXT NOT NULL,
    -- The end of the last day with any of its sums.
    end_ms INTEGER NOT NULL,
    -- An `Account` message.
    account BLOB NOT NULL
) STRICT;

-- Each account's hours, and the same again by days of UTC.
CREATE TABLE cost_sums (
    width_ms INTEGER NOT NULL,
    start_ms INTEGER NOT NULL,
    account_id INTEGER NOT NULL,
    present_ms REAL NOT NULL,
    cpu_ms REAL NOT NULL,
    rss_ms REAL NOT NULL,
    cpu_nanos REAL NOT NULL,
    rss_byte_seconds REAL NOT NULL,
    measured_core_seconds REAL NOT NULL,
    measured_byte_seconds REAL NOT NULL,
    core_seconds REAL NOT NULL,
    byte_seconds REAL NOT NULL,
    disk_byte_seconds REAL NOT NULL,
    gpu_seconds REAL NOT NULL,
    PRIMARY KEY (width_ms, start_ms, account_id)
) STRICT, WITHOUT ROWID;
