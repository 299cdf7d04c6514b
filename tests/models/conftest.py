import pytest

from tests.models.provider import Provider


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    anthropic = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL")
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", *anthropic):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
async def provider():
    async with Provider() as provider:
        yield provider


@pytest.fixture
async def gateway(provider):
    async with provider.gateway() as gateway:
        yield gateway
