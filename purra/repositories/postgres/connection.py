"""Opening one connection as its DSN asks, and saying which parameter is at fault if it fails."""

import asyncio
import os
import re
import socket
import ssl
from typing import Any

import asyncpg

from purra.core.values.errors import PurraError
from purra.process import fork
from purra.repositories.postgres.dsn import HELP, Dsn

# After these, the DSN's next host is tried.
_HOST_FAILED = OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched

# Each one's name in `socket`. macOS has its own for the first.
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_FILES = "sslrootcert", "sslcert", "sslkey", "sslcrl"

# What asyncpg's complaint mentions, and what we say instead.
_COMPLAINTS = {
    "root certificate": (
        "has an sslmode that needs a CA. Add sslrootcert=system, or the path of your server's CA."
    ),
    "direct TLS": "has sslnegotiation=direct, which needs sslmode=require or stronger.",
    "TLS version": "has a bad ssl_min_protocol_version or ssl_max_protocol_version.",
    **{
        name: f"has a bad {name}."
        for name in ("sslmode", "sslnegotiation", "target_session_attrs", "gsslib")
    },
}
_UNKNOWN_TO_SERVER = re.compile(r'(?:unrecognized|invalid) configuration parameter[ a-z]*"(.*)"')
_UNKNOWN_TO_POOLER = re.compile(r"unsupported startup parameter(?: in options)?: (.*)")


class Connection(asyncpg.Connection):  # type: ignore[misc]
    """A connection that a forked child never finalizes, as that would end the parent's session."""

    def __init__(self, protocol: object, transport: asyncio.Transport, *rest: Any) -> None:
        super().__init__(protocol, transport, *rest)
        self._socket = transport.get_extra_info("socket")
        fork.register(self)

    def set_tcp_options(self, dsn: Dsn) -> None:
        """As in libpq, an option that the platform lacks has no effect."""
        if not self._socket or self._socket.family not in (socket.AF_INET, socket.AF_INET6):
            return
        values = dict(dsn.keepalives or {})
        if dsn.keepalives is not None:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if re.fullmatch("[0-9]{1,9}", dsn.tcp_user_timeout):
            values["tcp_user_timeout"] = int(dsn.tcp_user_timeout)
        for name, value in values.items():
            if option := getattr(socket, _TCP_OPTIONS[name], None):
                self._socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def _after_fork(self) -> None:
        fork.keep(self)
        if self._socket:
            fork.let_go(self._socket)
            self._socket = None


async def open_connection(dsn: Dsn) -> Connection:
    try:
        db = await _connect_to_any_host(dsn)
    except ssl.SSLCertVerificationError:  # which is also a ValueError
        raise
    except (ValueError, LookupError, OverflowError) as error:
        known = (problem for words, problem in _COMPLAINTS.items() if words in str(error))
        refusal: Exception = dsn.error(next(known, f"has a bad host, port or option. {HELP}"))
    except FileNotFoundError as error:  # newer Pythons name the file
        refusal = FileNotFoundError(error.errno, error.strerror)
    except asyncpg.PostgresError as error:
        if not (found := _refused_parameter(dsn, error)):
            raise
        refusal = found
    else:
        try:
            db.set_tcp_options(dsn)
        except BaseException:
            db.terminate()
            raise
        return db
    raise refusal  # the first error may quote the DSN, so it must not even be chained


def missing_file(dsn: Dsn) -> str | None:
    """The parameter that names a file which is not there. `ssl` does not say which it is."""
    for name in _FILES:
        path = dsn.setting(name, f"PG{name.upper()}")
        if path and path != "system" and not os.path.exists(path):
            return name
    return None


async def _connect_to_any_host(dsn: Dsn) -> Connection:
    context = _system_context(dsn) if dsn.trusts_system else None

    async def connect(url: str) -> Connection:
        timeout_s = dsn.connect_timeout_s or None  # the pool has a limit of its own
        db: Connection = await asyncpg.connect(
            url, ssl=context, timeout=timeout_s, connection_class=Connection
        )
        return db

    *others, last = dsn.urls()
    for url in others:
        try:
            return await connect(url)
        except _HOST_FAILED:
            continue
    return await connect(last)


def _system_context(dsn: Dsn) -> ssl.SSLContext:
    """asyncpg takes `system` for a file's name. Given a context, it reads no other TLS setting."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    context.set_alpn_protocols(["postgresql"])
    if certificate := _tls_file(dsn, "sslcert", "postgresql.crt"):
        key, password = (
            _tls_file(dsn, "sslkey", "postgresql.key"),
            dsn.parameters.get("sslpassword"),
        )
        context.load_cert_chain(certificate, key, lambda: password or "")
    if revoked := _tls_file(dsn, "sslcrl", "root.crl"):
        context.load_verify_locations(revoked)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if least := dsn.setting("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"):
        context.minimum_version = _tls_version(least)
    if most := dsn.setting("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"):
        context.maximum_version = _tls_version(most)
    return context


def _tls_file(dsn: Dsn, name: str, default: str) -> str | None:
    usual = os.path.expanduser(f"~/.postgresql/{default}")
    return dsn.setting(name, f"PG{name.upper()}") or (usual if os.path.exists(usual) else None)


def _tls_version(name: str) -> ssl.TLSVersion:
    if not re.fullmatch(r"TLSv1(\.[123])?", name):
        raise ValueError("no such TLS version")
    return ssl.TLSVersion[name.replace(".", "_")]


def _refused_parameter(dsn: Dsn, error: Exception) -> PurraError | None:
    if found := _UNKNOWN_TO_SERVER.match(str(error)):
        problem = "which neither Purra nor the server knows. Remove it."
    elif found := _UNKNOWN_TO_POOLER.match(str(error)):
        problem = (
            "which the pooler refuses. Remove it, or use the database's direct URL. "
            "ALTER ROLE ... SET can give a setting to every session."
        )
    else:
        return None
    name = found[1].partition("=")[0]  # some versions of PgBouncer add the value
    # The server shortens a long name, and may spell it otherwise.
    if any(
        dsn.may_be_secret(given) and given.lower().startswith(name.lower()[:16])
        for given in dsn.parameters
    ):
        return dsn.error(f"has a parameter after its password, {problem} {HELP}")
    return dsn.error(f"has the parameter {name}, {problem}")
