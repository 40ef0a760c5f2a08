"""The result of a case, its formatting, and the directory that merges the results of runs."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

NUMPY = "NumPy"
RESULTS_DIRECTORY = Path(__file__).parents[1] / ".benchmarks" / "results"
_RATES = {"bytes": ("GB/s", 1e9), "flops": ("GFLOP/s", 1e9), "rows": ("M rows/s", 1e6)}


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def format_seconds(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{format_number(seconds / size)} {unit}"


@dataclass(frozen=True)
class Result:
    """The minimum times of one case: ``seconds`` for fastreg and ``baselines`` for the others.

    ``peers``, ``unchecked`` and the keys of ``algorithms`` are names in ``baselines``.
    """

    title: str
    seconds: float
    baselines: dict[str, float]
    peers: list[str]
    unchecked: list[str]
    algorithms: dict[str, str]
    targets: dict[str, float]
    work: dict[str, float]

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.baselines.__getitem__, default=None)

    def get_speedup(self, name: str) -> float:
        return self.baselines[name] / self.seconds

    def get_target(self, name: str) -> float | None:
        peer_target = self.targets.get("peers") if name == self.fastest_peer else None
        return self.targets.get(name, peer_target)

    def format_throughput(self) -> str:
        return ", ".join(
            f"{format_number(amount / _RATES[kind][1] / self.seconds)} {_RATES[kind][0]}"
            for kind, amount in self.work.items()
        )

    def format_target(self, name: str) -> str:
        target = self.get_target(name)
        if target is None:
            return ""
        return f"{target:.3g}× {'met' if self.get_speedup(name) >= target else 'MISSED'}"

    def format_label(self, name: str) -> str:
        """``name``, with † for a different algorithm and ‡ for an unchecked output."""
        marks = "†" * (name in self.algorithms) + "‡" * (name in self.unchecked)
        return f"{name} {marks}".rstrip()

    def format_notes(self, name: str) -> str:
        notes = [f"† {self.algorithms[name]}"] if name in self.algorithms else []
        return "; ".join(notes + ["‡ output not checked"] * (name in self.unchecked))

    def __str__(self) -> str:
        lines = [
            self.title,
            f"  {'fastreg':<34}{format_seconds(self.seconds):>9}   {self.format_throughput()}",
        ]
        for name, seconds in self.baselines.items():
            lines.append(
                f"  {name:<34}{format_seconds(seconds):>9}"
                f"{format_number(self.get_speedup(name)):>8}×"
                f"   {self.format_target(name):<14}{self.format_notes(name)}"
            )
        return "\n".join(line.rstrip() for line in lines)


def select_chart_rows(results: list[Result]) -> list[tuple[str, str, float]]:
    """The title, fastest peer and speed-up of each case with a peer target, and of each loss."""
    return [
        (result.title, result.format_label(peer), result.get_speedup(peer))
        for result in results
        if (peer := result.fastest_peer)
        and (any(map(result.get_target, result.peers)) or result.get_speedup(peer) < 1)
    ]


def save_result(topic: str, case_name: str, line_number: int, result: Result) -> None:
    """Save ``result``, replacing that of any earlier run of the case."""
    (RESULTS_DIRECTORY / topic).mkdir(parents=True, exist_ok=True)
    record = {"line_number": line_number, "result": asdict(result)}
    (RESULTS_DIRECTORY / topic / f"{case_name}.json").write_text(json.dumps(record))


def load_results() -> dict[str, list[Result]]:
    """The latest results by topic, in the order of the case files."""
    topics = {}
    for directory in sorted(RESULTS_DIRECTORY.glob("*")):
        records = [json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))]
        records.sort(key=lambda record: record["line_number"])
        topics[directory.name] = [Result(**record["result"]) for record in records]
    return topics
