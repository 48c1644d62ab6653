"""Turns bursts of records into figures."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from links.base import BUFFERS, IN_FLIGHT, Load
from stages import collect_reports
from teams import PING_PONG, Entry, Team, assemble

BURST_SECONDS = 0.03
MOST_PER_BURST = 50_000
SLOW_BURST_SECONDS = 0.15
FEWEST_BURSTS = 3

SECONDS_TO_SETTLE = 0.2
SECONDS_WATCHED = 1.0


@dataclass
class Timings:
    """One entry's bursts, in seconds."""

    intervals: list[float] = field(default_factory=list)  # between one record and the next
    rates: list[float] = field(default_factory=list)  # of each burst

    def add(self, chains: list[Sequence[int]]) -> None:
        # A chain is timed from its first record, so that starting up is not counted.
        arrivals = [times[1:] for times in chains]
        gaps = [(b - a) / 1e9 for times in arrivals for a, b in itertools.pairwise(times)]
        span = max(times[-1] for times in arrivals) - min(times[0] for times in arrivals)
        self.intervals += gaps
        self.rates.append(len(gaps) * 1e9 / span)

    def interval(self, quantile: float) -> float:
        self.intervals.sort()
        return self.intervals[int(quantile * len(self.intervals))]

    def rate(self) -> float:
        return statistics.median(self.rates)


def warm_up(team: Team, count: int) -> tuple[int, float]:
    """Gives how many records make a burst, and how long that takes."""
    team.burst(count)
    while True:
        seconds = max(times[-1] - times[1] for times in team.burst(count)) / 1e9
        if seconds >= 0.7 * BURST_SECONDS or count == MOST_PER_BURST:
            return count, seconds
        count = min(int(count * min(BURST_SECONDS / seconds, 10)) + 1, MOST_PER_BURST)


def race(entries: Sequence[Entry], load: Load, rounds: int) -> dict[Entry, Timings]:
    """The entries take turns, and all but one sleep. Slow ones sit out some rounds."""
    with contextlib.ExitStack() as stack:
        turns = []
        for entry in entries:
            team = stack.enter_context(assemble(entry, load))
            count, seconds = warm_up(team, 2 if entry.roles == PING_PONG else BUFFERS + 1)
            period = min(int(seconds / SLOW_BURST_SECONDS) + 1, max(rounds // FEWEST_BURSTS, 1))
            turns.append((entry, team, count, period))

        timings = {entry: Timings() for entry in entries}
        for round_number in range(rounds):
            # Going back and forth, so that nobody always follows the same entry.
            for entry, team, count, period in turns[:: -1 if round_number % 2 else 1]:
                if round_number % period == 0:
                    timings[entry].add(team.burst(count))
        return timings


def idle_shares(entry: Entry, load: Load) -> dict[str, float]:
    """The share of a core that each end uses while it waits, straight after a busy spell."""
    with assemble(entry, load) as team:
        producer, consumer = team.chains[0]
        shares = {}
        for name, waiter, other in (
            ("a receiver, on an empty channel", consumer, producer),
            ("a sender, on a full channel", producer, consumer),
        ):
            team.burst(1000)
            waiter.order(2 * IN_FLIGHT)
            time.sleep(SECONDS_TO_SETTLE)
            before = waiter.cpu_seconds()
            time.sleep(SECONDS_WATCHED)
            shares[name] = (waiter.cpu_seconds() - before) / SECONDS_WATCHED
            other.order(2 * IN_FLIGHT)
            collect_reports(team.stages)
        return shares
