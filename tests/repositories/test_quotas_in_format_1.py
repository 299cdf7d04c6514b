"""Reading quotas does not migrate an older store."""

from purra.repositories import open_repository
from purra.testing.repository_suite.quotas import reserve, tokens
from tests.stored.test_formats import location  # noqa: F401 (a fixture)


async def test_it_has_no_counts_until_a_write_migrates_it(location):  # noqa: F811
    async with open_repository(location, create=False) as repository:
        assert (await repository.list_quotas(), await tokens(repository)) == ([], (0, 0))
        assert not await repository.is_reserved("run", 1)
        await repository.change_quotas([reserve(1, 3)])
        assert await tokens(repository) == (0, 3)
