-- What aggregators that share a store tell each other. None of it outlasts them, and the embedded
-- store leaves it empty. Times are milliseconds on the database's clock.

-- One row for each aggregator at work. One that has lost its row joins again under a new id.
CREATE TABLE members (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    -- A hash of the settings on which all must agree.
    settings INTEGER NOT NULL,
    alive_until INTEGER NOT NULL,
    -- A `DiagnoseResponse` message with what only this aggregator knows.
    findings BLOB NOT NULL DEFAULT x''
) STRICT;

-- Work that one member does for all. It is free again when that member's row goes.
CREATE TABLE duties (
    name TEXT PRIMARY KEY,
    member INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- Where each agent's output stream is connected. A change takes a new id, so others can follow.
CREATE TABLE links (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent INTEGER NOT NULL UNIQUE,
    epoch INTEGER NOT NULL,
    -- NULL once the stream has ended.
    member INTEGER
) STRICT;

-- A request for a sidecar that is connected to another member, and then its reply.
CREATE TABLE relays (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    member INTEGER NOT NULL,
    agent INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    -- A `SandboxRequest` and a `SandboxReply` message.
    request BLOB NOT NULL,
    reply BLOB
) STRICT;
