import importlib.util
import os
from pathlib import Path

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

# What `--device` runs. The other tests are about work that stays on the host.
ON_A_DEVICE = {
    "devices",
    "loss",
    "model",
    "monitors",
    "step",
    "watch",
    "test_cost.py",
    "test_leaks.py",
}
ON_A_DEVICE |= {"test_not_faults.py", "test_oracle.py", "test_promises.py", "test_record.py"}


def pytest_addoption(parser):
    parser.addoption("--require-k2", action="store_true", help="fail if a k2 test is skipped")
    parser.addoption("--draws", type=int, default=300, help="loops for test_oracle.py to draw")
    parser.addoption(
        "--device", choices=["cpu", "sim", "cuda"], default="cpu", help="where the model runs"
    )


def pytest_configure(config):
    device = os.environ["TEST_DEVICE"] = config.getoption("--device")
    if device == "cuda":
        if not torch.cuda.is_available():
            raise pytest.UsageError(
                f"--device cuda needs a GPU, and torch {torch.__version__} sees none."
            )
        # Tests compare runs bit for bit.
        torch.backends.cudnn.deterministic = True
    if device == "sim":
        # It is compiled here, so that the workers do not wait for each other to do it.
        importlib.import_module("tests.simulated")


def pytest_ignore_collect(collection_path, config):
    tests = Path(__file__).parent
    if config.getoption("--device") != "cpu" and collection_path.parent == tests:
        return collection_path.name not in ON_A_DEVICE or None
    return None


def pytest_collection_modifyitems(config, items):
    device = config.getoption("--device")

    def belongs(item):
        return all(device in marker.args for marker in item.iter_markers("on"))

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("k2") and importlib.util.find_spec("k2") is None:
        pytest.skip("needs k2: run make test-k2")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if item.config.getoption("--device") != "sim":
        return (yield)
    torch.ops.sim.set("broken", 0)
    before = torch.ops.sim.get("kernels")
    result = yield
    if torch.ops.sim.get("kernels") == before and not item.get_closest_marker("on"):
        pytest.fail('Nothing ran on the device. Use it, or mark the test with on("cpu").')
    return result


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
def make_guard(request):
    guards = []

    def make(*args, **kwargs):
        if request.node.get_closest_marker("skips") and args[:1] in ((), ("repair",)):
            kwargs["overrides"] = {"non-finite-loss": "skip", **kwargs.get("overrides", {})}
        guards.append(trainguard.Guard(*args, **kwargs))
        return guards[-1]

    yield make
    for guard in guards:
        guard.close()


@pytest.fixture
def guard(make_guard):
    return make_guard()
