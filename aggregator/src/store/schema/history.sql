-- Usage history. `history/mod.rs` says how the parts fit together.

-- When an agent reported (kind 0), and any other time for which it has given readings (1) or
-- allocations alone (2).
CREATE TABLE reporting_spans (
    agent INTEGER NOT NULL,
    kind INTEGER NOT NULL,
    start_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    -- They outlive the agent's row.
    agent_id TEXT NOT NULL,
    hostname TEXT NOT NULL,
    PRIMARY KEY (agent, kind, start_ms)
) STRICT, WITHOUT ROWID;

-- Blocks of single runs' samples (tier 0), minutes (1) and hours (2).
CREATE TABLE history_blocks (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    tier INTEGER NOT NULL,
    -- Blocks of the next tier hold its data too.
    rolled INTEGER NOT NULL DEFAULT 0,
    start_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    written_ms INTEGER NOT NULL,
    -- The range of the hashes of its runs' agent ids.
    first_agent INTEGER NOT NULL,
    last_agent INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    -- A packed `Directory` message.
    directory BLOB NOT NULL
) STRICT;
CREATE INDEX history_blocks_by_time ON history_blocks (tier, end_ms);

-- Each tier may have lost data from before this time.
CREATE TABLE history_floors (tier INTEGER PRIMARY KEY, floor_ms INTEGER NOT NULL) STRICT;
INSERT INTO history_floors VALUES (0, 0), (1, 0), (2, 0);

-- The cluster (kind 0), frameworks (1), apps (2) and agents (3), whose usage is added up in advance.
CREATE TABLE series (
    id INTEGER PRIMARY KEY,
    kind INTEGER NOT NULL,
    framework_id TEXT NOT NULL,
    -- An app's name or an agent's id.
    name TEXT NOT NULL,
    hostname TEXT NOT NULL,
    shared INTEGER NOT NULL,
    start_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    UNIQUE (kind, framework_id, name)
) STRICT;

-- What each group of commits added to frameworks, until upkeep moves it to the table below.
CREATE TABLE recent_sums (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    start_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    sums BLOB NOT NULL
) STRICT;

-- What each sealing added to an hour of a series, until it is folded into the two tables below.
CREATE TABLE series_additions (
    id INTEGER PRIMARY KEY,
    series INTEGER NOT NULL,
    hour_ms INTEGER NOT NULL,
    slots BLOB NOT NULL
) STRICT;
CREATE INDEX series_additions_by_hour ON series_additions (series, hour_ms);

CREATE TABLE series_slots (
    series INTEGER NOT NULL,
    hour_ms INTEGER NOT NULL,
    slots BLOB NOT NULL,
    UNIQUE (series, hour_ms)
) STRICT;
CREATE INDEX series_slots_by_hour ON series_slots (hour_ms);

CREATE TABLE series_hours (
    series INTEGER NOT NULL,
    hour_ms INTEGER NOT NULL,
    summary BLOB NOT NULL,
    UNIQUE (series, hour_ms)
) STRICT;
CREATE INDEX series_hours_by_hour ON series_hours (hour_ms);
