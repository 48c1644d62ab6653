#!/usr/bin/env python3
"""Prints a man page: a template, with the usage and options that the program's --help gives.

Usage: fill.py TEMPLATE PROGRAM VERSION
"""

import re
import subprocess
import sys
from pathlib import Path

OPTION = re.compile(r"  (-[\w-]+(?:, -[\w-]+)*(?: [A-Z\[]\S*)?)(?: +(.*))?")


def help_of(*command: str) -> str:
    return subprocess.check_output([*command, "--help"], text=True)


def escape(text: str) -> str:
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq")


def emphasise(usage: str) -> str:
    """What is typed as it stands is bold, and placeholders are italic."""
    marked = re.sub(r"\b[A-Z]+\b", r"\\fI\g<0>\\fB", escape(usage))
    return f"\\fB{marked}\\fR"


def synopsis(text: str) -> str:
    lines = re.findall(r"^(?:Usage:|      ) (\S.*)", text.partition("\n\n")[0], re.MULTILINE)
    return "\n.br\n".join(map(emphasise, lines))


def options(text: str, omit: tuple[str, ...] = ()) -> str:
    entries: list[list[str]] = []
    for line in text.partition("\n\n")[2].splitlines():
        if option := OPTION.fullmatch(line):
            entries.append([option[1], option[2] or ""])
        elif entries and line.startswith("    "):
            entries[-1][1] += " " + line.strip()
    return "\n".join(
        f".TP\n{emphasise(usage)}\n{escape(meaning)}"
        for usage, meaning in entries
        if usage not in omit
    )


def commands(program: str, overview: str) -> str:
    common = tuple(option[1] for option in map(OPTION.fullmatch, overview.splitlines()) if option)
    sections = []
    for name in re.findall(r"^  ([a-z]+) ", overview, re.MULTILINE):
        text = help_of(program, name)
        prose = text.partition("\n\nOptions:")[0].splitlines()[1:]
        sections += [f".SS {synopsis(text)}", *map(escape, filter(None, prose))]
        sections.append(options(text, omit=common))
    return "\n".join(filter(None, sections))


def main(template: str, program: str, version: str) -> None:
    program = str(Path(program).resolve())
    overview = help_of(program)
    parts = {
        "VERSION": lambda: version,
        "SYNOPSIS": lambda: synopsis(overview),
        "OPTIONS": lambda: options(overview),
        "COMMANDS": lambda: commands(program, overview),
    }
    print(re.sub(r"@([A-Z]+)@", lambda name: parts[name[1]](), Path(template).read_text()), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
