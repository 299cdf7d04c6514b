import shutil
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Certificate:
    """A self-signed certificate for 127.0.0.1, which is also its own private CA."""

    path: Path
    key: Path

    def server_context(self, *, clients: "Certificate | None" = None) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.path, self.key)
        if clients:
            context.load_verify_locations(clients.path)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


def new_certificate(folder: Path) -> Certificate:
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    made = Certificate(folder / "certificate.pem", folder / "key.pem")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        f"-subj /CN={folder.name} -addext subjectAltName=IP:127.0.0.1"
    )
    files = "-out", made.path, "-keyout", made.key
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return made


@pytest.fixture(scope="session")
def server_certificate(tmp_path_factory):
    return new_certificate(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="session")
def client_certificate(tmp_path_factory):
    return new_certificate(tmp_path_factory.mktemp("client"))
