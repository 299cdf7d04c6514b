import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.cli.serving import HANDLER, ROOT, Server, serving


@pytest.fixture(autouse=True)
def empty_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    for name in "PURRA_DB", "PURRA_SERVER", "PURRA_META_SERVER":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[tuple[Server, Path]]:
    folder = tmp_path_factory.mktemp("served")
    with serving(folder) as server:
        yield server, folder


@pytest.fixture
def server(
    shared_server: tuple[Server, Path], empty_folder: None, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Server]:
    """An `ar serve` in the current folder, with no functions, an empty log and `demo.py`.

    Its process is shared. A test that signals it or needs other options calls `serving` instead.
    """
    server, folder = shared_server
    monkeypatch.chdir(folder)
    Path("demo.py").write_text(HANDLER)
    yield server
    # Instances of a deleted function are never reused, even if its name is deployed again.
    for function in server.http.get(ROOT).json()["result"]["functions"]:
        server.http.delete(f"{ROOT}/{function['functionVersionUrn']}").raise_for_status()
    for path in folder.iterdir():
        if path.name == "serve.log":
            path.write_text("")
        elif path.is_file():
            path.unlink()
        elif path.name != ".purra":
            shutil.rmtree(path)
