from functools import partial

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


@pytest.fixture
def set_precision(request):
    """Sets a backend's `fp32_precision` for one test. `monkeypatch` cannot undo that, since it is no real attribute."""

    def change(backend, precision):
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = precision

    return change
