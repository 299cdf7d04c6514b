"""The tables of a PostgreSQL store, format by format. `docs/storage.md` describes each column."""

from collections.abc import Sequence
from typing import NamedTuple


class Schema(NamedTuple):
    """A schema with a format of its own. `first_locked` is the table that writers lock first."""

    name: str
    called: str  # in a message
    migrations: Sequence[str]
    first_locked: str


# `runs_by_age` is on an expression so that the planner cannot choose it for a filtered listing,
# where it would scan every newer Run to reach the old ones that match. `runs_by_agent_status` is
# on an expression so that the planner cannot choose a less selective index in its place.
_FORMAT_1 = """
    CREATE TABLE purra.format (version integer PRIMARY KEY);
    INSERT INTO purra.format VALUES (0);
    CREATE TABLE purra.runs (
        number bigint GENERATED ALWAYS AS IDENTITY,
        run_id text COLLATE "C" PRIMARY KEY,
        agent text COLLATE "C" NOT NULL,
        config text NOT NULL,
        session text COLLATE "C",
        binding text,
        status text COLLATE "C" NOT NULL,
        seq bigint NOT NULL,
        summarised_at bigint NOT NULL,
        token bigint NOT NULL,
        lease_until float8 NOT NULL,
        created_at float8 NOT NULL,
        updated_at float8 NOT NULL,
        whole boolean NOT NULL,
        pending bytea,
        transcript bytea
    ) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.01);
    CREATE TABLE purra.segments (
        run_id text COLLATE "C",
        first bigint NOT NULL,
        last bigint,
        data bytea NOT NULL,
        PRIMARY KEY (run_id, last)
    );
    CREATE TABLE purra.receipts (writer text PRIMARY KEY, batch bigint NOT NULL, at timestamptz);
    CREATE INDEX runs_by_age ON purra.runs ((-number));
    CREATE INDEX runs_by_status ON purra.runs (status, number);
    CREATE INDEX runs_by_agent ON purra.runs (agent, number);
    CREATE INDEX runs_by_agent_status ON purra.runs (agent, status, (number * 1));
    CREATE INDEX runs_by_session ON purra.runs (session, number) WHERE session IS NOT NULL;
    CREATE INDEX runs_to_claim ON purra.runs (agent, lease_until) WHERE status = 'running';
    CREATE INDEX runs_pending ON purra.runs (number) WHERE pending IS NOT NULL
"""

# A 0.1 process may still be writing. So each new column has a default, and no new name is one that
# its queries use for something else.
# Of the tables that writers use, this locks only `runs`, so it cannot deadlock with them.
# Triggers keep the other tables right, even when 0.1 ends or deletes a Run. There are no foreign
# keys, which every commit would pay for.
# A count or a reservation has NULLs for its amounts only inside the transaction that locks it.
# A milestone's time is never before the present, since a Run with a lower number may be yet to
# commit. Every write uses up a number, so the interval is a prime, which no rhythm can avoid.
_FORMAT_2 = """
    ALTER TABLE purra.runs
        ADD COLUMN follows_deleted boolean NOT NULL DEFAULT false,
        ADD COLUMN wake_at float8,
        ADD COLUMN sleep_token bigint,
        ADD COLUMN blocked bytea,
        ADD COLUMN priority bigint NOT NULL DEFAULT 0,
        ADD COLUMN due_at float8,
        ADD COLUMN position bigint,
        ADD COLUMN ticket bigint,
        ADD COLUMN has_queue boolean NOT NULL DEFAULT false,
        ADD COLUMN error_code bytea,
        ADD COLUMN usage bytea,
        ADD COLUMN labels text,
        ADD COLUMN spec bytea;
    DROP INDEX purra.runs_to_claim;
    CREATE INDEX runs_to_claim ON purra.runs (agent, priority, lease_until)
        WHERE status = 'running';
    CREATE INDEX runs_due ON purra.runs (agent, due_at)
        WHERE due_at IS NOT NULL AND status = 'waiting';
    CREATE INDEX runs_by_turn ON purra.runs (session, coalesce(position, number))
        WHERE session IS NOT NULL;
    CREATE INDEX runs_queued ON purra.runs (session, ticket)
        WHERE position = 0 AND ticket IS NOT NULL AND status IN ('running', 'waiting');
    CREATE INDEX runs_marked ON purra.runs (agent, number)
        WHERE follows_deleted AND session IS NULL;

    CREATE TABLE purra.specs (digest bytea PRIMARY KEY, data bytea NOT NULL);
    CREATE INDEX runs_by_spec ON purra.runs (spec) WHERE spec IS NOT NULL;

    CREATE TABLE purra.labels (
        number bigint,
        name text COLLATE "C",
        value text COLLATE "C" NOT NULL,
        run_status text COLLATE "C" NOT NULL,
        has_pending boolean NOT NULL,
        PRIMARY KEY (number, name)
    ) WITH (autovacuum_vacuum_scale_factor = 0.01);
    CREATE INDEX labels_by_value ON purra.labels (name, value, (-number));
    CREATE INDEX labels_by_status ON purra.labels (name, value, run_status, (number * 1));
    CREATE INDEX labels_pending ON purra.labels (name, value, (number + 0)) WHERE has_pending;

    CREATE TABLE purra.message_keys (
        session text COLLATE "C",
        key text COLLATE "C",
        run_id text COLLATE "C" NOT NULL,
        PRIMARY KEY (session, key)
    );
    CREATE INDEX message_keys_by_run ON purra.message_keys (run_id);

    CREATE TABLE purra.quotas (
        name text COLLATE "C",
        per text COLLATE "C",
        starts_at bigint,
        open_calls bigint,
        cost numeric,
        tokens numeric,
        requests numeric,
        reserved_cost numeric,
        reserved_tokens numeric,
        reserved_requests numeric,
        PRIMARY KEY (name, per, starts_at)
    ) WITH (fillfactor = 50);
    CREATE TABLE purra.reservations (
        run_id text COLLATE "C",
        attempt bigint,
        periods text,
        expires_at float8,
        cost numeric,
        tokens numeric,
        requests numeric,
        PRIMARY KEY (run_id, attempt)
    ) WITH (fillfactor = 50);
    CREATE INDEX reservations_expiring ON purra.reservations (expires_at)
        WHERE expires_at IS NOT NULL;

    CREATE TABLE purra.milestones (number bigint PRIMARY KEY, at float8 NOT NULL);
    CREATE INDEX milestones_by_time ON purra.milestones (at, number);
    INSERT INTO purra.milestones
        SELECT max(number), max(max(created_at)) OVER (ORDER BY max(number))
        FROM purra.runs GROUP BY number / 1021;

    CREATE FUNCTION purra.add_milestone() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE last purra.milestones;
    BEGIN
        SELECT * INTO last FROM purra.milestones WHERE number < new.number
            ORDER BY number DESC LIMIT 1;
        INSERT INTO purra.milestones
            SELECT new.number,
                greatest(max(created_at), last.at, extract(epoch FROM clock_timestamp()))
            FROM purra.runs WHERE -number BETWEEN -new.number AND -coalesce(last.number, 0)
            ON CONFLICT DO NOTHING;
        RETURN NULL;
    END $$;
    CREATE TRIGGER add_milestone AFTER INSERT ON purra.runs FOR EACH ROW
        WHEN (new.number % 1021 = 0) EXECUTE FUNCTION purra.add_milestone();

    CREATE FUNCTION purra.keep_labels() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF TG_OP = 'INSERT' THEN
            INSERT INTO purra.labels
                SELECT new.number, key, value, new.status, new.pending IS NOT NULL
                FROM json_each_text(new.labels::json);
        ELSE
            UPDATE purra.labels SET run_status = new.status, has_pending = new.pending IS NOT NULL
                WHERE number = new.number;
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER run_created AFTER INSERT ON purra.runs FOR EACH ROW
        WHEN (new.labels IS NOT NULL) EXECUTE FUNCTION purra.keep_labels();
    CREATE TRIGGER run_changed AFTER UPDATE ON purra.runs FOR EACH ROW
        WHEN (
            new.labels IS NOT NULL
            AND (new.status <> old.status OR (new.pending IS NULL) <> (old.pending IS NULL))
        ) EXECUTE FUNCTION purra.keep_labels();

    CREATE FUNCTION purra.forget_run() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        DELETE FROM purra.labels WHERE number = old.number;
        DELETE FROM purra.message_keys WHERE run_id = old.run_id;
        RETURN NULL;
    END $$;
    CREATE TRIGGER run_deleted AFTER DELETE ON purra.runs FOR EACH ROW
        EXECUTE FUNCTION purra.forget_run()
"""

# Step n takes a store from format n to format n + 1. Released steps never change.
MIGRATIONS = [_FORMAT_1, _FORMAT_2]
RUNS = Schema("purra", "store", MIGRATIONS, "runs")
