"""`make test-gpu`: the tests that need a card, for whichever frameworks see one, and a summary for a bug report."""

import importlib
import platform
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

from onnxdiff.core.registry import load_converter

FRAMEWORKS = ("paddle", "torch")
_LIBRARIES = ("onnxdiff", "onnx", "onnxruntime", "onnxruntime-gpu", "triton")
_LONGEST_FAILURE = 25

collect_ignore = [f"test_{name}_on_gpu.py" for name in FRAMEWORKS if find_spec(name) is None]


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", help="cpu runs the tests that need no GPU kernel")
    parser.addoption("--summary", type=Path, help="a file to which the summary is added")


def gpu_count(name):
    if find_spec(name) is None:
        return 0
    framework = importlib.import_module(name)
    if name == "torch":
        return framework.cuda.device_count()
    return framework.device.cuda.device_count() if framework.is_compiled_with_cuda() else 0


@pytest.fixture
def device(request):
    # The option exists only where this folder is named on the command line.
    return request.config.getoption("--device", "cuda")


@pytest.fixture
def needs(device):
    """Skips the test unless the framework is installed, and sees this many GPUs."""

    def check(name, gpus=None):
        pytest.importorskip(name)
        gpus = int(device != "cpu") if gpus is None else gpus
        if gpu_count(name) < gpus:
            pytest.skip(f"{name} needs {gpus} GPU{'s' * (gpus > 1)} for this")

    return check


@pytest.fixture(params=FRAMEWORKS)
def framework(request, needs):
    needs(request.param)
    return request.param


def pytest_sessionfinish(session):
    if not (path := session.config.getoption("--summary", None)):
        return
    results = session.config.pluginmanager.get_plugin("terminalreporter").stats
    lines = [f"== Python {platform.python_version()} on {platform.platform()}", *_environment()]
    for outcome in ("passed", "skipped", "failed", "error"):
        for report in results.get(outcome, ()):
            lines.append(f"{outcome:8}{report.nodeid.rpartition('::')[2]}")
            if report.skipped:
                lines[-1] += f": {report.longrepr[2].removeprefix('Skipped: ')}"
            if report.failed:
                lines += [f"    {line[:200]}" for line in report.longreprtext.splitlines()[-_LONGEST_FAILURE:]]
    if not results.get("passed") and not session.testsfailed:
        lines.append("Nothing ran: no framework here sees a GPU. Set one up with make gpu, or name it in GPU_PYTHON.")
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
    with path.open("a") as file:
        print(*lines, "", sep="\n", file=file)


def _environment():
    installed = {each.name: each.version for each in metadata.distributions()}
    yield ", ".join(f"{name} {installed[name]}" for name in _LIBRARIES if name in installed)
    for name in filter(find_spec, FRAMEWORKS):
        converter, gpus = load_converter(name), gpu_count(name)
        try:
            with converter.default_device("cuda" if gpus else "cpu"):
                settings = ", ".join(f"{key}={value}" for key, value in converter.environment().items())
        except Exception as error:  # The summary matters most where something is broken.
            settings = repr(error)
        yield f"{name} sees {gpus} GPUs: {settings}"
