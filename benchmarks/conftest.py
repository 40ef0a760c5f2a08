"""The ``compare_timings`` fixture."""

from dataclasses import asdict

import pytest

from benchmarks.comparison import Case, Comparison, measure_case
from benchmarks.configuration import get_simd_levels
from benchmarks.results import Result, save_result

_RESULTS = pytest.StashKey[list[Result]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="use the gate's sizes")
    parser.addoption("--peers", default="", help="time only peers whose names contain this text")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_RESULTS] = []


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    terminalreporter.section(f"time / fastreg's time, at SIMD level {get_simd_levels()[0]}")
    for result in config.stash[_RESULTS]:
        terminalreporter.write_line(str(result))


@pytest.fixture
def compare_timings(request: pytest.FixtureRequest) -> Comparison:
    option = request.config.option
    if gate_worker := request.config.pluginmanager.get_plugin("gate_worker"):
        return Comparison(option.quick, gate_worker.serve_case)
    benchmark = request.getfixturevalue("benchmark")

    def run_case(case: Case) -> None:
        result = measure_case(case, benchmark, option.peers)
        benchmark.extra_info.update(asdict(result))
        request.config.stash[_RESULTS].append(result)
        active_level, best_level = get_simd_levels()
        if not option.quick and not option.peers and active_level == best_level:
            topic = request.path.stem.removeprefix("test_")
            case_name = request.node.name.removeprefix("test_")
            save_result(topic, case_name, request.node.location[1], result)

    return Comparison(option.quick, run_case)
