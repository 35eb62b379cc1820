import pytest


@pytest.fixture(scope="session", autouse=True)
def export_cache(tmp_path_factory, request):
    """One cache for the whole run, and for all its processes: the tests neither read nor fill the user's."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if hasattr(request.config, "workerinput") else own) / "cache"
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield folder
