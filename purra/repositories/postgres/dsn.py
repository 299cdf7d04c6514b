"""Reading a PostgreSQL URL, as libpq, hosting services and other drivers write it.

asyncpg knows about half of libpq's parameters, and sends any other to the server as a setting,
which the server refuses. So each of those is taken out here: it is honoured, dropped as harmless,
or refused by name. No error quotes a value, since any value may be part of a password.
"""

import os
import re
from urllib.parse import parse_qsl, quote, unquote, urlencode

from purra.core.values.errors import PurraError, invalid

_HOST = r"(?:\[[^\]@/]*\]|[^\[\]:,@/?#]*)(?::\d{1,5})?"
# Strict, or an unescaped password could be parsed as the host or path, and be shown.
# SQLAlchemy adds its driver's name to the scheme.
_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?P<login>[^@/?#]*@)?"
    rf"(?P<hosts>{_HOST}(?:,{_HOST})*)(?P<path>/[^@?#]*)?(?:\?(?P<query>[^@#]*))?"
)
HELP = (
    "Write it as postgresql://user:password@host:5432/database, and percent-encode any "
    "@ / ? # or & in the user's name or the password."
)

_SECRETS = {"password", "sslpassword"}
# From the weakest to the strongest.
_SSL_MODES = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]
_TRUE, _FALSE = ("1", "true", "on", "yes"), ("0", "false", "off", "no")

# These change nothing that Purra does, whatever their value.
_HARMLESS = {
    # libpq
    *("gssdelegation", "load_balance_hosts", "max_protocol_version", "sslcompression"),
    # Prisma. With `pgbouncer` or without it, the pooler is tested.
    *("connection_limit", "max_connection_lifetime", "max_idle_connection_lifetime", "pgbouncer"),
    *("pool_timeout", "schema", "socket_timeout", "statement_cache_size"),
    # SQLAlchemy, node-postgres, and Supabase on Vercel
    *("async_fallback", "prepared_statement_cache_size", "uselibpqcompat", "supa", "workaround"),
}

_USE_VERIFY_FULL = "To be sure of the server, use sslmode=verify-full."
_USE_A_PASSWORD = "Log in with a password or a client certificate."
# What asyncpg cannot do: the values that ask for nothing, and the remedy for any other.
_UNSUPPORTED: dict[str, tuple[tuple[str, ...], str]] = {
    "gssencmode": (("disable", "prefer"), "To encrypt the connection, use sslmode."),
    "hostaddr": ((), "Give the address as the host."),
    "min_protocol_version": (("3.0",), "Purra speaks version 3.0 of the protocol."),
    "oauth_client_id": ((), _USE_A_PASSWORD),
    "oauth_client_secret": ((), _USE_A_PASSWORD),
    "oauth_issuer": ((), _USE_A_PASSWORD),
    "oauth_scope": ((), _USE_A_PASSWORD),
    "replication": (_FALSE, "Purra needs an ordinary connection."),
    "require_auth": ((), _USE_VERIFY_FULL),
    "requirepeer": ((), "Restrict who can write to the socket's folder."),
    "scram_client_key": ((), _USE_A_PASSWORD),
    "scram_server_key": ((), _USE_A_PASSWORD),
    "sslcertmode": (("allow",), "A client certificate is sent if there is one."),
    "sslcrldir": ((), "Give the revocation lists in one file, as sslcrl."),
    "sslidentity": ((), "Give the client's certificate as sslcert and sslkey, in PEM files."),
    "sslkeylogfile": ((), "Set SSLKEYLOGFILE in the environment."),
    "sslsni": (("1",), "The host's name is always sent."),
}
# The largest values that Linux takes.
_KEEPALIVE_LIMITS = {
    "keepalives_idle": 32767,
    "keepalives_interval": 32767,
    "keepalives_count": 127,
}
_MAX_INT = 2**31 - 1


class Dsn:
    """A URL, taken apart. Of all that it holds, only `address` and `warnings` are safe to show."""

    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url) if isinstance(url, str) and url.isprintable() else None
        # With & or ; in place of the ?, a password would be shown as part of the database's name.
        if not parts or re.search("(?i)(password|pwd)=", parts["hosts"] + (parts["path"] or "")):
            raise invalid(f"The PostgreSQL DSN cannot be read. {HELP}")
        self._hosts, self._path = parts["hosts"], parts["path"] or ""
        # Python's URL parser would take brackets in a password for an IPv6 address.
        self._login = quote(parts["login"] or "", safe="%:@")
        self.address = f"postgresql://{self._hosts}{self._path}"
        self.warnings: list[str] = []
        # Those that remain at the end are for asyncpg and the server.
        self.parameters = self._split(parts["query"] or "")
        self._after_secret = _after_a_secret(list(self.parameters))
        self._drop_unsupported()
        self._translate()
        self._let_parameters_win()
        self._read_channel_binding()
        self.trusts_system = self._read_system_roots()
        self.connect_timeout_s = self._take_number("connect_timeout", _MAX_INT)
        self.keepalives = self._read_keepalives()
        # The server has a setting of this name too, so it may have a unit.
        self.tcp_user_timeout = self.parameters.pop("tcp_user_timeout", "")

    def urls(self) -> list[str]:
        """The URLs to give asyncpg, in turn. `connect_timeout` applies to each, as in libpq."""
        # To prefer a standby, asyncpg must see all the hosts at once.
        together = self.setting("target_session_attrs", "PGTARGETSESSIONATTRS") == "prefer-standby"
        hosts = self._hosts.split(",") if self.connect_timeout_s and not together else [self._hosts]
        query = urlencode(self.parameters)
        return [f"postgresql://{self._login}{host}{self._path}?{query}" for host in hosts]

    def setting(self, name: str, variable: str) -> str | None:
        """A parameter's value, or else that of its variable in the environment."""
        return self.parameters.get(name) or os.environ.get(variable)

    def error(self, problem: str) -> PurraError:
        return invalid(f"The DSN of {self.address} {problem}")

    def may_be_secret(self, name: str) -> bool:
        """Whether this name may be the rest of a password, after an & that was not encoded."""
        return name in self._after_secret

    def _split(self, query: str) -> dict[str, str]:
        if any(field and "=" not in field for field in query.split("&")):
            raise self.error(f"has a parameter with no value. {HELP}")
        return dict(parse_qsl(query))

    def _drop_unsupported(self) -> None:
        for name in _HARMLESS:
            self.parameters.pop(name, None)
        for name, (harmless, remedy) in _UNSUPPORTED.items():
            if name in self.parameters and self.parameters.pop(name).lower() not in harmless:
                raise self.error(f"asks for {name}, which Purra cannot honour. {remedy}")

    def _translate(self) -> None:
        """Turn other drivers' spellings into libpq's. If both are there, libpq's wins."""
        parameters = self.parameters
        for theirs, ours in [
            ("fallback_application_name", "application_name"),
            ("timeout", "connect_timeout"),
            ("unix_sock", "host"),
        ]:
            if theirs in parameters:
                parameters.setdefault(ours, parameters.pop(theirs))
        if parameters.get("client_encoding") == "auto":
            del parameters["client_encoding"]
        if parameters.get("sslmode") == "no-verify":
            parameters["sslmode"] = "require"
        if self._take_choice("requiressl", *_TRUE, *_FALSE) in _TRUE:
            parameters.setdefault("sslmode", "require")
        if ssl := self._take_choice("ssl", *_TRUE, *_FALSE, *_SSL_MODES):
            mode = "require" if ssl in _TRUE else "disable" if ssl in _FALSE else ssl
            parameters.setdefault("sslmode", mode)
        if self._take_choice("sslaccept", "strict", "accept_invalid_certs") == "strict":
            parameters["sslmode"] = "verify-full"
            parameters.setdefault("sslrootcert", "system")

    def _let_parameters_win(self) -> None:
        """In libpq a parameter replaces the same part before the `?`, but asyncpg ignores it."""
        parameters, replaced = self.parameters, dict[str, str]()
        if "dbname" in parameters:
            self._path = ""
        if self._login and parameters.keys() & {"user", "password"}:
            user, _, password = self._login.removesuffix("@").partition(":")
            replaced |= {"user": user, "password": password}
            self._login = ""
        if self._hosts and parameters.keys() & {"host", "port"}:
            hosts = [re.split(r":(?=\d+$)", it) for it in self._hosts.split(",")]
            replaced["host"] = ",".join(name for name, *_ in hosts)
            if any(port for _, *port in hosts):
                replaced["port"] = ",".join(port[0] if port else "5432" for _, *port in hosts)
            self._hosts = ""
        self.parameters = {name: unquote(it) for name, it in replaced.items() if it} | parameters
        self.address = f"postgresql://{self._hosts}{self._path}"

    def _read_channel_binding(self) -> None:
        """asyncpg has no channel binding, and Neon's URLs all require it. Do what we can."""
        if self._take_choice("channel_binding", "disable", "prefer", "require") != "require":
            return
        # A service file may have a stronger mode, which ours would replace.
        if "service" in self.parameters and "sslmode" not in self.parameters:
            raise self.error("has channel_binding=require and a service. Add sslmode to it.")
        if self._ssl_mode() in _SSL_MODES[:3]:
            self.parameters["sslmode"] = "require"
        if self._ssl_mode() != "verify-full":
            self.warnings.append(
                f"Purra cannot do the channel_binding that the DSN of {self.address} requires. "
                "It requires TLS instead, but that alone does not prove who the server is. Use "
                "sslmode=verify-full, with sslrootcert=system or the file of your server's CA."
            )

    def _read_system_roots(self) -> bool:
        """Anyone can get a certificate from a public CA, so with these the name is checked too."""
        if self.setting("sslrootcert", "PGSSLROOTCERT") != "system":
            return False
        if self._ssl_mode() in _SSL_MODES[3:]:
            return True
        self.warnings.append(
            f"The server of {self.address} is not verified: sslrootcert=system has no effect "
            "without sslmode=verify-full."
        )
        return False

    def _read_keepalives(self) -> dict[str, int] | None:
        """The timings that replace the system's, or None if keepalives are not asked for."""
        asked = any(name in self.parameters for name in _KEEPALIVE_LIMITS)
        if "keepalives" in self.parameters:
            asked = bool(self._take_number("keepalives", _MAX_INT))
        timings = {name: self._take_number(name, most) for name, most in _KEEPALIVE_LIMITS.items()}
        return {name: value for name, value in timings.items() if value} if asked else None

    def _ssl_mode(self) -> str:
        return (self.setting("sslmode", "PGSSLMODE") or "prefer").replace("_", "-")

    def _take_choice(self, name: str, *choices: str) -> str:
        value = self.parameters.pop(name, "").lower()
        if value and value not in choices:
            raise self.error(f"has a bad {name}. Use one of: {', '.join(choices)}.")
        return value

    def _take_number(self, name: str, most: int) -> int:
        """As in libpq, zero or less means that it is not set."""
        value = self.parameters.pop(name, "0").strip()
        if not re.fullmatch(r"-?[0-9]{1,10}", value) or int(value) > most:
            raise self.error(f"has a bad {name}. Use a whole number, up to {most}.")
        return max(int(value), 0)


def _after_a_secret(names: list[str]) -> list[str]:
    return next((names[n + 1 :] for n, name in enumerate(names) if name in _SECRETS), [])
