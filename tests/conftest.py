import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import trainguard

torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-k2", action="store_true", help="fail if a k2 test is skipped")
    parser.addoption("--draws", type=int, default=300, help="loops for test_oracle.py to draw")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("k2") and importlib.util.find_spec("k2") is None:
        pytest.skip("needs k2: run make test-k2")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.get_closest_marker("k2") and item.config.getoption("--require-k2"):
        report.outcome, report.longrepr = "failed", f"skipped under --require-k2: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("TRAINGUARD_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_swallowed_trouble(request, caplog):
    """The guard turns its own errors into warnings, which must not hide them from the tests."""
    yield
    if not request.node.get_closest_marker("trouble"):
        messages = [record.getMessage() for record in caplog.get_records("call")]
        assert [message for message in messages if "trainguard could not" in message] == []


@pytest.fixture
def make_guard():
    guards = []

    def make(*args, **kwargs):
        guards.append(trainguard.Guard(*args, **kwargs))
        return guards[-1]

    yield make
    for guard in guards:
        guard.close()


@pytest.fixture
def guard(make_guard):
    return make_guard()
