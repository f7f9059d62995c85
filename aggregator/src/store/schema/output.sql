-- Task output. Every chunk, naming and stream's end takes the next number of one sequence, which is
-- never reused. In that order, output is expired, then sealed in blocks, then recent.

CREATE TABLE output_state (
    last_sequence INTEGER NOT NULL DEFAULT 0,
    sealed_sequence INTEGER NOT NULL DEFAULT 0,
    expired_sequence INTEGER NOT NULL DEFAULT 0,
    -- The newest row that `output_forgotten` has had to drop.
    forgotten_sequence INTEGER NOT NULL DEFAULT 0,
    recent_bytes INTEGER NOT NULL DEFAULT 0,
    sealed_bytes INTEGER NOT NULL DEFAULT 0
) STRICT;
INSERT INTO output_state DEFAULT VALUES;

-- One archived file of one run.
CREATE TABLE output_streams (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    run_key INTEGER NOT NULL,
    file TEXT NOT NULL,
    -- The offset of the next chunk.
    size INTEGER NOT NULL DEFAULT 0,
    -- Where the line that is unfinished at `size` began.
    line_start INTEGER NOT NULL DEFAULT 0,
    -- Bytes of data taken so far, which count towards the run's cap.
    kept_bytes INTEGER NOT NULL DEFAULT 0,
    -- The offset after the last gap that was committed.
    gap_until INTEGER NOT NULL DEFAULT 0,
    first_sequence INTEGER,
    last_sequence INTEGER,
    end_sequence INTEGER,
    -- The offset after the last expired chunk, that chunk's number, and its block's newest time.
    expired_until INTEGER NOT NULL DEFAULT 0,
    expired_sequence INTEGER,
    expired_ms INTEGER,
    -- The sidecar's own record of its position in the file.
    checkpoint BLOB NOT NULL DEFAULT x'',
    UNIQUE (run_key, file)
) STRICT;
CREATE INDEX output_streams_by_end ON output_streams (end_sequence);
CREATE INDEX output_streams_by_expiry ON output_streams (expired_sequence) WHERE expired_sequence IS NOT NULL;

-- A task that became known after its run's stream had begun. Those who subscribe to the task get
-- the stream so far at this sequence number.
CREATE TABLE output_namings (
    sequence INTEGER PRIMARY KEY,
    stream INTEGER NOT NULL,
    task INTEGER NOT NULL,
    size INTEGER NOT NULL,
    ended INTEGER NOT NULL,
    UNIQUE (stream, task)
) STRICT;

-- For each framework and role, the newest chunk that was deleted with its run.
CREATE TABLE output_forgotten (
    sequence INTEGER NOT NULL,
    framework_id TEXT NOT NULL,
    framework_name TEXT NOT NULL,
    principal TEXT NOT NULL,
    role TEXT NOT NULL,
    UNIQUE (framework_id, role)
) STRICT;
CREATE INDEX output_forgotten_by_sequence ON output_forgotten (sequence);

-- Data and gaps that have not been sealed yet.
CREATE TABLE output_chunks (
    sequence INTEGER PRIMARY KEY,
    stream INTEGER NOT NULL,
    end_offset INTEGER NOT NULL,
    archived_ms INTEGER NOT NULL,
    -- An `Entry` message.
    entry BLOB NOT NULL
) STRICT;
CREATE INDEX output_chunks_by_stream ON output_chunks (stream, end_offset);

-- A block holds the chunks after those of the block before, up to `last_sequence`.
CREATE TABLE output_blocks (
    last_sequence INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    -- With an allowance for its rows in `output_segments`.
    bytes INTEGER NOT NULL,
    newest_ms INTEGER NOT NULL
) STRICT;

-- Consecutive chunks of one stream, stored together in one block.
CREATE TABLE output_segments (
    last_sequence INTEGER PRIMARY KEY,
    first_sequence INTEGER NOT NULL,
    stream INTEGER NOT NULL,
    start_offset INTEGER NOT NULL,
    end_offset INTEGER NOT NULL,
    line_start INTEGER NOT NULL,
    -- Its offset in the block.
    position INTEGER NOT NULL,
    length INTEGER NOT NULL,
    checksum INTEGER NOT NULL
) STRICT;
CREATE INDEX output_segments_by_stream ON output_segments (stream, end_offset);
