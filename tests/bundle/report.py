"""The one report, as plain text."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from jobs import Case, Outcome

DETAIL_LINES = 60
REHEARSAL = "This ran on the CUDA simulator, and not on a GPU, so there are no figures."


@dataclass(frozen=True)
class Section:
    """What came of a step."""

    name: str
    seconds: float
    cases: list[Case]
    figures: str = ""

    def having(self, outcome: Outcome) -> list[Case]:
        return [case for case in self.cases if case.outcome == outcome]

    @property
    def outcome(self) -> Outcome:
        ranked = [Outcome.FAILED, Outcome.UNFINISHED, Outcome.PASSED, Outcome.SKIPPED]
        return next(filter(self.having, ranked), Outcome.FAILED)

    def __str__(self) -> str:
        counts = [f"{len(self.having(kind))} {kind}" for kind in Outcome if self.having(kind)]
        tally = ", ".join(counts) or "it ran no test"
        return f"{self.name:<13}{self.outcome.upper():<12}{self.seconds:4.0f} s  {tally}"


def abridged(text: str) -> str:
    lines = text.strip().splitlines()
    if len(lines) > DETAIL_LINES:
        lines[DETAIL_LINES // 3 : -2 * DETAIL_LINES // 3] = ["[...]"]
    return "\n".join(line[:400] for line in lines)


def indented(text: str) -> str:
    return textwrap.indent(text, "    ")


@dataclass
class Report:
    path: Path
    simulated: bool
    pending: list[str]  # steps
    facts: dict[str, str]
    sections: list[Section] = field(default_factory=list)
    obstacle: str = ""

    def add(self, section: Section) -> None:
        self.pending.remove(section.name)
        self.sections.append(section)
        self.save()

    @property
    def passed(self) -> bool:
        outcomes = {section.outcome for section in self.sections}
        return not self.pending and outcomes <= {Outcome.PASSED, Outcome.SKIPPED}

    def summary(self) -> str:
        subject = "A rehearsal of tensorpier's" if self.simulated else "tensorpier's"
        title = f"{subject} GPU bundle: {'PASSED' if self.passed else 'NOT PASSED'}"
        facts = [f"{name + ':':<14}{value}" for name, value in self.facts.items()]
        steps = [*map(str, self.sections), *(f"{name:<13}NOT RUN" for name in self.pending)]
        parts = [
            title,
            self.simulated and REHEARSAL,
            self.obstacle,
            *map("\n".join, (facts, steps)),
        ]
        if not self.simulated:
            parts += [
                f"Figures of {s.name}\n{indented(s.figures)}" for s in self.sections if s.figures
            ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def details(self) -> str:
        parts = []
        for section in self.sections:
            for outcome in (Outcome.FAILED, Outcome.UNFINISHED):
                parts += [
                    f"{outcome.upper()} in {section.name}: {case.name}\n"
                    + indented(abridged(case.detail))
                    for case in section.having(outcome)
                ]
        for section in self.sections:
            reasons = Counter(case.detail for case in section.having(Outcome.SKIPPED))
            if reasons:
                lines = [f"{count:>4}  {reason}" for reason, count in reasons.most_common()]
                parts.append("\n".join([f"Skipped in {section.name}", *lines]))
        return "".join(f"\n{part}\n" for part in parts)

    def save(self) -> None:
        """After every step, so that something is left if the whole run is killed."""
        draft = self.path.with_suffix(".new")
        draft.write_text(self.summary() + self.details(), errors="replace")
        draft.replace(self.path)
