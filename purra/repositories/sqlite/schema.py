"""The tables of a SQLite store, format by format. `docs/storage.md` says what each column holds."""

_FORMAT_1 = """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY,
        run_id TEXT NOT NULL UNIQUE,
        agent TEXT NOT NULL,
        config TEXT NOT NULL,
        session TEXT,
        binding TEXT,
        status TEXT NOT NULL,
        seq INTEGER NOT NULL,
        summarised_at INTEGER NOT NULL,
        token INTEGER NOT NULL,
        lease_until REAL NOT NULL,
        created_at REAL NOT NULL,
        updated_at REAL NOT NULL,
        whole INTEGER NOT NULL DEFAULT 0,
        pending BLOB,
        transcript BLOB
    );
    CREATE TABLE segments (place INTEGER PRIMARY KEY, first INTEGER NOT NULL, data BLOB NOT NULL);
    CREATE INDEX runs_by_status ON runs (status);
    CREATE INDEX runs_by_agent ON runs (agent);
    CREATE INDEX runs_by_agent_status ON runs (agent, status);
    CREATE INDEX runs_by_session ON runs (session) WHERE session IS NOT NULL;
    CREATE INDEX runs_to_claim ON runs (agent, lease_until) WHERE status = 'running';
    CREATE INDEX runs_pending ON runs (number) WHERE pending IS NOT NULL
"""

# A 0.1 process may still be writing. So each new column has a default, no new name is one that its
# queries use for something else, and `runs_to_claim` keeps the name by which they ask for it.
# Triggers keep the other tables right when 0.1 ends or deletes a Run. SQLite gives a deleted Run's
# number to the next, which must not inherit its labels.
_FORMAT_2 = """
    ALTER TABLE runs ADD COLUMN follows_deleted INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE runs ADD COLUMN wake_at REAL;
    ALTER TABLE runs ADD COLUMN sleep_token INTEGER;
    ALTER TABLE runs ADD COLUMN blocked BLOB;
    ALTER TABLE runs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE runs ADD COLUMN due_at REAL;
    ALTER TABLE runs ADD COLUMN position INTEGER;
    ALTER TABLE runs ADD COLUMN ticket INTEGER;
    ALTER TABLE runs ADD COLUMN error_code BLOB;
    ALTER TABLE runs ADD COLUMN usage BLOB;
    ALTER TABLE runs ADD COLUMN labels TEXT;
    ALTER TABLE runs ADD COLUMN spec BLOB;
    DROP INDEX runs_to_claim;
    CREATE INDEX runs_to_claim ON runs (agent, priority, lease_until) WHERE status = 'running';
    CREATE INDEX runs_due ON runs (agent, due_at) WHERE due_at IS NOT NULL AND status = 'waiting';
    CREATE INDEX runs_by_turn ON runs (session, coalesce(position, number))
        WHERE session IS NOT NULL;
    CREATE INDEX runs_queued ON runs (session, ticket)
        WHERE position = 0 AND ticket IS NOT NULL AND status IN ('running', 'waiting');
    CREATE INDEX runs_marked ON runs (agent, number) WHERE follows_deleted AND session IS NULL;

    CREATE TABLE specs (digest BLOB PRIMARY KEY, data BLOB NOT NULL);
    CREATE INDEX runs_by_spec ON runs (spec) WHERE spec IS NOT NULL;

    CREATE TABLE labels (
        number INTEGER NOT NULL,
        name TEXT NOT NULL,
        value TEXT NOT NULL,
        run_status TEXT NOT NULL,
        has_pending INTEGER NOT NULL,
        PRIMARY KEY (number, name)
    ) WITHOUT ROWID;
    CREATE INDEX labels_by_value ON labels (name, value, number);
    CREATE INDEX labels_by_status ON labels (name, value, run_status, number);
    CREATE INDEX labels_pending ON labels (name, value, number) WHERE has_pending;

    CREATE TABLE message_keys (
        session TEXT NOT NULL,
        key TEXT NOT NULL,
        run_id TEXT NOT NULL,
        PRIMARY KEY (session, key)
    ) WITHOUT ROWID;
    CREATE INDEX message_keys_by_run ON message_keys (run_id);

    CREATE TABLE quotas (
        name TEXT NOT NULL,
        per TEXT NOT NULL,
        starts_at INTEGER NOT NULL,
        open_calls INTEGER NOT NULL,
        cost TEXT NOT NULL,
        tokens TEXT NOT NULL,
        requests TEXT NOT NULL,
        reserved_cost TEXT NOT NULL,
        reserved_tokens TEXT NOT NULL,
        reserved_requests TEXT NOT NULL,
        PRIMARY KEY (name, per, starts_at)
    ) WITHOUT ROWID;
    CREATE TABLE reservations (
        run_id TEXT NOT NULL,
        attempt INTEGER NOT NULL,
        periods TEXT NOT NULL,
        expires_at REAL,
        cost TEXT NOT NULL,
        tokens TEXT NOT NULL,
        requests TEXT NOT NULL,
        PRIMARY KEY (run_id, attempt)
    ) WITHOUT ROWID;
    CREATE INDEX reservations_expiring ON reservations (expires_at) WHERE expires_at IS NOT NULL;

    CREATE TABLE milestones (number INTEGER PRIMARY KEY, at REAL NOT NULL);
    CREATE INDEX milestones_by_time ON milestones (at);
    INSERT INTO milestones SELECT max(number), max(max(created_at)) OVER (ORDER BY max(number))
        FROM runs GROUP BY number / 1024;

    CREATE TRIGGER run_changed AFTER UPDATE OF status, pending ON runs
    WHEN new.labels IS NOT NULL
        AND (new.status <> old.status OR (new.pending IS NULL) <> (old.pending IS NULL))
    BEGIN
        UPDATE labels SET run_status = new.status, has_pending = new.pending IS NOT NULL
        WHERE number = new.number;
    END;
    CREATE TRIGGER run_deleted AFTER DELETE ON runs BEGIN
        DELETE FROM labels WHERE number = old.number;
        DELETE FROM message_keys WHERE run_id = old.run_id;
        DELETE FROM specs
        WHERE digest = old.spec AND NOT EXISTS (SELECT 1 FROM runs WHERE spec = old.spec);
        DELETE FROM milestones WHERE number > (SELECT coalesce(max(number), 0) FROM runs);
    END
"""

# Step n takes a store from format n to format n + 1. Released steps never change.
MIGRATIONS = [_FORMAT_1, _FORMAT_2]
