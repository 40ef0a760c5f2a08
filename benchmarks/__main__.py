"""The command line of the benchmarks."""

import argparse
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.base_build import GateError, build_commit, select_base_commit
from benchmarks.configuration import get_simd_levels
from benchmarks.decision import Status, run_gate
from benchmarks.gate import BuildPair
from benchmarks.results import RESULTS_DIRECTORY, load_results

BENCHMARKS_DIRECTORY = Path(__file__).parent


def parse_build_path(text: str) -> Path:
    if not Path(text, "fastreg", "__init__.py").exists():
        raise argparse.ArgumentTypeError(f"{text} contains no fastreg package")
    return Path(text).resolve()


def create_parser() -> argparse.ArgumentParser:
    selection = argparse.ArgumentParser(add_help=False)
    selection.add_argument("topics", nargs="*", help="TOPIC of test_TOPIC.py; default all")
    selection.add_argument("-k", default="", metavar="PATTERN", help="select cases, as in pytest")
    parser = argparse.ArgumentParser("python -m benchmarks")
    modes = parser.add_subparsers(dest="mode", required=True)

    run = modes.add_parser("run", parents=[selection], help="time NumPy and the peers too")
    run.add_argument("--peers", default="", help="time only peers whose names contain this text")
    run.add_argument("--quick", action="store_true", help="use the gate's sizes")
    run.epilog = "Other options go to pytest."

    gate = modes.add_parser("gate", parents=[selection], help="compare with a base commit")
    base = gate.add_mutually_exclusive_group()
    base.add_argument("--base", metavar="REVISION", help="default: the merge base with main")
    base.add_argument("--base-path", type=parse_build_path, help="an existing build of the base")
    gate.add_argument("--head-path", type=parse_build_path, help="default: the installed fastreg")
    gate.add_argument("--threshold", type=float, default=20, metavar="PERCENT", help="default: 20")
    gate.add_argument("--full", action="store_true", help="every case, at full size")
    gate.add_argument("--no-numpy", action="store_true", help="skip the NumPy baselines")

    modes.add_parser("page", help="write docs/benchmarks.md and its chart from the saved results")
    return parser


def compare_builds(arguments: argparse.Namespace, pytest_arguments: list[str]) -> int:
    base_path, repository = arguments.base_path, BENCHMARKS_DIRECTORY.parent
    if not base_path:
        commit = select_base_commit(repository, arguments.base)
        print(f"Base commit: {commit[:10]}", flush=True)
        base_path = build_commit(repository, commit, get_simd_levels()[0])
    if not arguments.full:
        pytest_arguments = [*pytest_arguments, "--quick", "-m", "not full_only"]
    # The quick sizes are too small to occupy many threads.
    os.environ.update(OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2")
    builds = BuildPair(arguments.head_path, base_path, pytest_arguments, not arguments.no_numpy)
    statuses = run_gate(builds.measure_cases, arguments.threshold / 100)
    counts = ", ".join(f"{count} {status}" for status, count in Counter(statuses.values()).items())
    print(f"Threshold {arguments.threshold:g}%: {counts}")
    failures = [name for name in statuses if statuses[name] in (Status.SLOWER, Status.ERROR)]
    for name in failures:
        print(f"{statuses[name]}: {name}")
    return 1 if failures else 0


def main() -> int | str:
    parser = create_parser()
    arguments, pytest_options = parser.parse_known_args()
    if pytest_options and arguments.mode != "run":
        parser.error(f"unrecognized arguments: {' '.join(pytest_options)}")

    if arguments.mode == "page":
        from benchmarks.page import write_page  # slow to import

        if not (results := load_results()):
            return "There are no results yet: run `make bench` first."
        write_page(results)
        return 0

    paths = [BENCHMARKS_DIRECTORY / f"test_{topic}.py" for topic in arguments.topics]
    if missing := [path.name for path in paths if not path.exists()]:
        parser.error(f"unknown topic: there is no {', '.join(missing)}")
    pytest_arguments = [*map(str, paths or [BENCHMARKS_DIRECTORY]), "-k", arguments.k]
    if arguments.mode == "gate":
        try:
            return compare_builds(arguments, pytest_arguments)
        except GateError as error:
            return f"error: {error}"

    if sys.argv[1:] == ["run"]:  # a whole run leaves no result of a deleted case behind
        shutil.rmtree(RESULTS_DIRECTORY, ignore_errors=True)
    pytest_options += [f"--peers={arguments.peers}", *["--quick"] * arguments.quick]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    return subprocess.call([*command, *pytest_arguments, *pytest_options])


if __name__ == "__main__":
    sys.exit(main())
