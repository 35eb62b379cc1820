import pytest


@pytest.fixture(scope="session", autouse=True)
def export_cache(tmp_path_factory):
    """One cache for the whole run: the tests neither read nor fill the user's."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield folder
