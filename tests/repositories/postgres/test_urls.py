"""The URLs that hosting services and other drivers hand out."""

import asyncio
import gc
import os
import random
import socket
import sys
import tempfile
import traceback
from urllib.parse import quote, urlsplit

import pytest

from purra import PostgresRepository, PurraError
from purra.repositories import open_repository
from purra.repositories.postgres import pool
from purra.testing.repository_suite.steps import LONG_S, refused, start
from tests.models.http.conftest import new_certificate
from tests.pgbouncer_server import PgBouncer
from tests.support import until


async def opens(dsn):
    async with open_repository(dsn) as repository:
        assert isinstance(repository, PostgresRepository)
        return await repository.list_runs() == []


async def failure(dsn):
    with pytest.raises(PurraError) as caught:
        await opens(dsn)
    return caught.value


def everything_in(error):
    texts = []
    while error:
        texts += traceback.format_exception_only(error)
        error = error.__context__
    return "".join(texts)


@pytest.fixture(autouse=True)
def no_settings_of_the_users(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "PGSSLMODE", "PGSSLROOTCERT", "SSL_CERT_FILE":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "query",
    [
        "connect_timeout=10&keepalives=1&keepalives_idle=30&keepalives_interval=10",
        "connect_timeout=0&keepalives=0&keepalives_count=5&tcp_user_timeout=0",
        "connect_timeout=-1&keepalives_idle=&",
        "channel_binding=prefer&gssencmode=prefer&sslcompression=0&sslsni=1&sslcertmode=allow",
        "channel_binding=disable&gssencmode=disable&load_balance_hosts=random&gssdelegation=0",
        "min_protocol_version=3.0&max_protocol_version=latest&replication=false",
        "client_encoding=auto&requiressl=0",
        "schema=public&connection_limit=1&pool_timeout=20&socket_timeout=5&pgbouncer=true",
        "sslaccept=accept_invalid_certs&statement_cache_size=0",
        "supa=base-pooler.x&workaround=supabase-pooler.vercel&uselibpqcompat=true",
        "ssl=false&prepared_statement_cache_size=0&timeout=10",
    ],
)
async def test_ordinary_parameters_connect(postgres_store, query, caplog):
    assert await opens(f"{postgres_store}?{query}")
    assert caplog.text == ""


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg", "postgresql+psycopg2"])
async def test_a_scheme_may_name_a_driver(postgres_store, scheme):
    dsn = postgres_store.replace("postgresql", scheme)
    assert await opens(dsn)
    assert repr(PostgresRepository(dsn)) == repr(PostgresRepository(postgres_store))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://{user}@{host}:{unused}/{name}?port={port}",
        "postgresql://{user}@{host}/{name}?port={port}",
        "postgresql://{user}@%2Fabsent:{port}/{name}?host={host}",
        "postgresql://{user}@{host}:{port}/absent?dbname={name}",
        "postgresql://absent@{host}:{port}/{name}?user={user}",
    ],
)
async def test_a_parameter_replaces_the_same_part_of_the_url(postgres_store, monkeypatch, url):
    parts = urlsplit(postgres_store)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PGPORT", str(unused.getsockname()[1]))
        dsn = url.format(
            user=parts.username,
            host=parts.hostname,
            port=parts.port,
            name=parts.path[1:],
            unused=os.environ["PGPORT"],
        )
        assert await opens(dsn)


@pytest.mark.parametrize(
    ("query", "setting", "value"),
    [
        ("options=-c%20work_mem%3D7MB&connect_timeout=5", "work_mem", "7MB"),
        ("options=-c+work_mem=7MB", "work_mem", "7MB"),
        ("statement_timeout=1min&statement_timeout=2min", "statement_timeout", "2min"),
        ("tcp_user_timeout=9s", "tcp_user_timeout", "9000" if sys.platform == "linux" else "0"),
        ("fallback_application_name=b", "application_name", "b"),
        ("application_name=a%26%2B&fallback_application_name=b", "application_name", "a&+"),
    ],
)
async def test_settings_reach_the_server(postgres, postgres_dsn, query, setting, value):
    async with PostgresRepository(f"{postgres_dsn}?{query}") as repository:
        change = f"ALTER TABLE purra.segments ADD s text DEFAULT current_setting('{setting}')"
        postgres.sql(change, postgres_dsn)
        await start(repository)
    assert postgres.sql("SELECT s FROM purra.segments", postgres_dsn) == value


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("gssencmode=require", "gssencmode"),
        ("require_auth=hush", "require_auth"),
        ("hostaddr=127.0.0.1", "hostaddr"),
        ("oauth_client_secret=hush", "oauth_client_secret"),
        ("replication=database", "replication"),
        ("sslidentity=hush.p12", "sslidentity"),
        ("connect_timeout=hush", "connect_timeout"),
        ("connect_timeout=" + "9" * 5000, "connect_timeout"),
        ("keepalives=hush", "keepalives"),
        ("keepalives_count=128", "keepalives_count"),
        ("channel_binding=hush", "channel_binding"),
        ("channel_binding=require&service=runs", "Add sslmode"),
        ("ssl=hush", "bad ssl"),
        ("sslmode=hush", "sslmode"),
        ("sslmode=hush&channel_binding=require", "sslmode"),
        ("sslmode=verify-full", "Add sslrootcert=system"),
        ("sslmode=verify-full&sslrootcert=absent/hush.pem", "sslrootcert"),
        ("sslmode=require&sslrootcert=system&sslcert=absent/hush.pem", "sslcert"),
        ("sslmode=require&sslrootcert=system&ssl_min_protocol_version=hush", "ssl_min_protocol"),
        ("sslnegotiation=direct", "sslnegotiation"),
        ("target_session_attrs=hush", "target_session_attrs"),
        ("conect_timeout=hush", "conect_timeout"),
        ("password=a&hush=hush", "after its password"),
        ("password=a&hush.!=hush", "after its password"),
        ("sslpassword=a&Hush" + "h" * 80 + "=hush", "after its password"),
    ],
    ids=lambda text: text[:60],
)
async def test_a_parameter_that_cannot_be_used_is_named(postgres_store, caplog, query, named):
    error = await failure(f"{postgres_store}?{query}")
    assert (error.code, named in error.message) == ("invalid_argument", True), error
    assert "hush" not in (everything_in(error) + caplog.text).lower()


@pytest.mark.parametrize("separator", "&; ")
def test_a_password_is_not_shown_as_part_of_the_databases_name(separator):
    with pytest.raises(PurraError) as caught:
        PostgresRepository(f"postgresql://127.0.0.1/runs{separator}password=hush")
    assert "hush" not in everything_in(caught.value)


async def test_odd_passwords_log_in_and_are_never_shown(postgres_store, caplog):
    odd = "hush[]{}%41%:;=+!$'\"\\ é@/?#&hush"
    with PgBouncer(postgres_store, password=odd) as server:
        login = server.dsn.replace("purra@", "purra:{}@")
        assert await opens(login.format(quote(odd, safe="")))
        assert await opens(login.format(quote(odd, safe="[]{}:;=+!$'\"\\ é&")))
        assert await opens(f"{server.dsn}?password={quote(odd, safe='')}")
        assert await opens(f"{login.format('wrong')}?password={quote(odd, safe='')}")
        assert await opens(f"{login.format(quote(odd, safe=''))}?user=purra")
        choose = random.Random(14)
        for _ in range(60):
            wrong = "hush".join(choose.choices([*"[]%:;=+ é@/?#&", ""], k=4))
            dsn = choose.choice([login.format(wrong), f"{server.dsn}?password={wrong}"])
            assert "hush" not in everything_in(await failure(dsn)) + caplog.text, dsn


@pytest.fixture
def silent_port():
    """Connections to it are made, and never answered."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


async def test_connect_timeout_bounds_each_host(postgres_store, silent_port, monkeypatch):
    monkeypatch.setattr(pool, "SILENCE_S", LONG_S)
    silent = f"127.0.0.1:{silent_port}"
    async with asyncio.timeout(30):
        error, opened = await asyncio.gather(
            failure(f"postgresql://purra@{silent}/runs?connect_timeout=1"),
            opens(postgres_store.replace("@", f"@{silent},") + "?connect_timeout=1"),
        )
    assert (error.code, "no answer" in error.message, opened) == ("storage_failed", True, True)


async def test_connect_timeout_may_be_longer_than_our_own_limit(postgres_store, monkeypatch):
    monkeypatch.setattr(pool, "SILENCE_S", 0)
    assert "no answer" in (await failure(postgres_store)).message
    async with PostgresRepository(f"{postgres_store}?connect_timeout=60") as repository:
        monkeypatch.undo()
        assert await repository.list_runs() == []


@pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's socket options")
@pytest.mark.parametrize(
    ("switch", "expected"), [("", 1), ("keepalives=1&", 1), ("keepalives=0&", 0)]
)
async def test_keepalives_are_set_on_the_socket(postgres, postgres_store, switch, expected):
    query = "keepalives_idle=31&keepalives_interval=7&keepalives_count=4&tcp_user_timeout=9001"
    names = "TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"
    async with PostgresRepository(f"{postgres_store}?{switch}{query}"):
        [ours] = [
            it
            for it in gc.get_objects()
            if type(it) is socket.socket
            and it.fileno() >= 0
            and it.family == socket.AF_INET
            and it.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 9001
        ]
        assert ours.getpeername()[1] == postgres.port
        assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE) == expected
        timings = [ours.getsockopt(socket.IPPROTO_TCP, getattr(socket, name)) for name in names]
        assert (timings == [31, 7, 4]) == bool(expected)


async def test_cloud_sqls_unix_sockets(postgres_store):
    with tempfile.TemporaryDirectory(suffix=":region:instance") as folder:
        os.chmod(folder, 0o777)
        with PgBouncer(postgres_store, unix_socket_dir=folder) as server:
            path = f"{folder}/.s.PGSQL.{server.port}"
            await until(lambda: os.path.exists(path))
            for query in f"host={folder}&port={server.port}", f"unix_sock={path}":
                assert await opens(
                    f"postgresql://purra@/runs?{query}&keepalives_idle=9&connect_timeout=9"
                )
                assert await opens(f"postgresql://purra@%2Fabsent/runs?{query}")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return new_certificate(tmp_path_factory.mktemp("server"))


def with_tls(dsn, certificate, **settings):
    files = {"client_tls_cert_file": certificate.path, "client_tls_key_file": certificate.key}
    return PgBouncer(dsn, **{"client_tls_sslmode": "require", **files, **settings})


@pytest.mark.parametrize(
    "query",
    [
        "sslmode=require&channel_binding=require",
        "channel_binding=require",
        "sslmode=disable&channel_binding=require",
        "ssl=true",
        "ssl=require",
        "requiressl=1",
        "sslmode=no-verify",
    ],
)
async def test_these_require_tls(postgres_store, certificate, caplog, query):
    with with_tls(postgres_store, certificate) as server:
        assert await opens(f"{server.dsn}?{query}&keepalives=1")
    assert caplog.text.count("Use sslmode=verify-full") == ("channel_binding" in query)
    assert "rejected SSL" in (await failure(f"{postgres_store}?{query}")).message


async def test_channel_binding_does_not_weaken_the_environments_mode(
    postgres_store, certificate, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    with with_tls(postgres_store, certificate) as server:
        dsn = f"{server.dsn}?channel_binding=require&sslrootcert="
        assert await opens(dsn + str(certificate.path))
        (other := tmp_path / "other").mkdir()
        assert "verify failed" in (await failure(dsn + str(new_certificate(other).path))).message
    assert caplog.text == ""


@pytest.mark.parametrize(
    "query",
    [
        "sslmode=verify-full&sslrootcert=system",
        "sslmode=require&sslrootcert=system",
        "sslaccept=strict",
    ],
)
async def test_the_systems_roots_verify_the_server(postgres_store, certificate, monkeypatch, query):
    with with_tls(postgres_store, certificate) as server:
        dsn = f"{server.dsn}?{query}"
        assert "verify failed" in (await failure(dsn)).message
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate.path))
        assert await opens(dsn)
        assert "mismatch" in (await failure(dsn.replace("127.0.0.1", "localhost"))).message


async def test_the_systems_roots_go_with_other_tls_settings(
    postgres_store, certificate, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.path))
    settings = {
        "client_tls_sslmode": "verify-full",
        "client_tls_ca_file": certificate.path,
        "client_tls_protocols": "tlsv1.2",
    }
    with with_tls(postgres_store, certificate, **settings) as server:
        anonymous = f"{server.dsn}?sslmode=verify-full&sslrootcert=system"
        dsn = f"{anonymous}&sslcert={certificate.path}&sslkey={certificate.key}"
        assert await opens(dsn)
        for wrong in anonymous, f"{dsn}&ssl_min_protocol_version=TLSv1.3":
            with refused("storage_failed"):
                await opens(wrong)


async def test_roots_that_are_not_used_are_warned_of(postgres_store, caplog):
    assert await opens(f"{postgres_store}?sslrootcert=system")
    assert "is not verified" in caplog.text
