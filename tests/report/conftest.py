import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import onnxdiff
from onnxdiff.report.page import render

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="session")
def trained():
    """A real report with a fault in each phase: the pool's padding, a cut gradient and the learning rate."""
    import paddle
    import torch

    class PaddleNet(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.last = paddle.nn.Linear(6, 6), paddle.nn.Linear(6, 6)
            self.pool = paddle.nn.AvgPool2D(3, stride=1, padding=1)

        def forward(self, x):
            x = self.pool(self.first(x))  # 池化 </script><script>window.injected = true</script>
            return self.last(x * x.detach())

    class TorchNet(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)
            self.pool = torch.nn.AvgPool2d(3, stride=1, padding=1)

        def forward(self, x):
            x = self.pool(self.first(x))
            return self.last(x * x)

    torch.manual_seed(0)
    x = np.random.default_rng(0).standard_normal((2, 3, 6, 6), dtype=np.float32)
    optimizers = (
        lambda model: paddle.optimizer.SGD(0.02, parameters=model.parameters()),
        lambda model: torch.optim.SGD(model.parameters(), 0.01),
    )
    return onnxdiff.compare(PaddleNet(), TorchNet(), x, sync_weights=True, steps=2, optimizer=optimizers)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip(f"The page's tests need one of {', '.join(BROWSERS)} on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def tab(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(30_000)
    return page


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a report, or HTML, from a file. Anything on the console fails the test, as does any other request."""
    file, problems = tmp_path / "report.html", []
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error.stack),
        "request": lambda request: request.url == file.as_uri() or problems.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def opened(report):
        file.write_text(report if isinstance(report, str) else render(report), encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    yield opened
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == []
