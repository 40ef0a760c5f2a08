import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest


def pytest_configure():
    # A background job inherits an ignored SIGINT, under which the tests of Ctrl-C would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def ax():
    """Axes that must also render."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3, 2), dpi=40)
    yield figure.subplots()
    figure.draw_without_rendering()


@pytest.fixture(scope="session")
def reference():
    """The folder of certified data, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "reference"
    if not folder.is_dir():
        pytest.skip("../shared/reference is absent")
    return folder


@pytest.fixture
def routes(request, monkeypatch):
    """The names in the test module's ``ROUTES`` whose (module, attribute) has been called."""
    names = set()

    def record_call(name, function, *arguments, **keywords):
        names.add(name)
        return function(*arguments, **keywords)

    for name, (module, attribute) in request.module.ROUTES.items():
        monkeypatch.setattr(module, attribute, partial(record_call, name, vars(module)[attribute]))
    return names
