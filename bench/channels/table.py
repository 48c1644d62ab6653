"""Prints the figures and their verdicts."""

from measures import Timings
from rows import IDLE_SHARE, RELATIONS, Row
from teams import Entry


class Table:
    def __init__(self) -> None:
        self.met = 0
        self.missed: list[str] = []

    def add_race(self, row: Row, timings: dict[Entry, Timings]) -> None:
        latency = row.figure == "latency"
        headings = ("one way, µs", "p99, µs") if latency else ("records/s", "p99 gap, µs")
        print(f"\n{row.name:<36}{headings[0]:>14}{headings[1]:>14}")

        medians = {}
        for entry, timing in timings.items():
            if latency:
                median, p99 = (timing.interval(quantile) / 2 * 1e6 for quantile in (0.5, 0.99))
            else:
                median, p99 = timing.rate(), timing.interval(0.99) * 1e6
            medians[entry.contender] = median
            print(f"  {entry.name:<34}{number(median):>14}{number(p99):>14}")

        for target in row.targets:
            if target.ours in medians and target.theirs in medians:
                ratio = medians[target.ours] / medians[target.theirs]
                self.judge(
                    row,
                    RELATIONS[target.relation](ratio, target.ratio),
                    f"{target.ours.name} is {ratio:.3g}x {target.theirs.name}"
                    f" ({target.relation} {target.ratio:g}x)",
                )

    def add_idle(self, row: Row, shares: dict[str, float]) -> None:
        print(f"\n{row.name:<36}{'of a core':>14}")
        for name, share in shares.items():
            print(f"  {name:<34}{share:>14.3%}")
        most = max(shares.values())
        self.judge(row, most < IDLE_SHARE, f"an end uses {most:.3%} (under {IDLE_SHARE:.1%})")

    def judge(self, row: Row, met: bool, finding: str) -> None:
        print(f"  {'met' if met else 'MISSED'}: {finding}")
        if met:
            self.met += 1
        else:
            self.missed.append(f"{row.name}: {finding}")

    def conclude(self) -> None:
        print(f"\nTargets: {self.met} met, {len(self.missed)} missed")
        for finding in self.missed:
            print(f"  {finding}")


def number(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"
