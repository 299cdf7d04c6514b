import pytest


@pytest.fixture(autouse=True)
def store_and_user(empty_folder, monkeypatch):
    monkeypatch.setenv("PURRA_DB", "runs.db")
    monkeypatch.setenv("LOGNAME", "ada")
