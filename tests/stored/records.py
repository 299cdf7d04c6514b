"""What a reader saw in a fixture when it was written, as JSON data that is kept beside it."""

import gzip
import json
from pathlib import Path

import msgspec

from purra import PurraError, Run, Session
from tests.support import journal


async def observe(repository):
    infos = await repository.list_runs(limit=1000)
    filters = {
        "waiting": {"status": "waiting"},
        "labeled": {"labels": {"tenant": "a"}},
        "recent": {"since": infos[len(infos) // 2].created_at},
    }
    seen = {
        "listing": infos,
        "filtered": {
            name: [it.run_id for it in await repository.list_runs(limit=1000, **options)]
            for name, options in filters.items()
        },
        "pending": await repository.pending(),
        "quotas": await repository.list_quotas(),
        "sessions": {
            name: await Session(repository, name).messages(private=True)
            for name in sorted({it.session for it in infos if it.session})
        },
        "runs": {it.run_id: await _observe_run(repository, it.run_id) for it in infos},
    }
    return json.loads(json.dumps(msgspec.to_builtins(seen, enc_hook=_error_as_data)))


async def _observe_run(repository, run_id):
    run = await Run.open(repository, run_id)
    events = [json.loads(it.to_json()) for it in await journal(run)]
    return {"snapshot": await run.snapshot(), "events": events}


def _error_as_data(error):
    assert isinstance(error, PurraError), error
    return {"code": error.code, "message": error.message}


def kinds_in(record):
    """A child's event counts both as `child.event` and as what that wraps."""
    events = [it for run in record["runs"].values() for it in run["events"]]
    wrapped = [it["payload"]["event"] for it in events if it["kind"] == "child.event"]
    return {it["kind"] for it in events + wrapped}


def differences(then, now, path=""):
    """Where `now` departs from `then`. A later release may add fields, and nothing else."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from differences(value, now.get(key, "<missing>"), f"{path}/{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif then != now:
        yield f"{path}: {then!r:.200} is now {now!r:.200}"


def path_for(fixture):
    return Path(f"{fixture}.json.gz")


def save(fixture, record):
    path_for(fixture).write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))


def load(fixture):
    return json.loads(gzip.decompress(path_for(fixture).read_bytes()))
