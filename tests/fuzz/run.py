"""Builds and runs the fuzzers for ./dev fuzz: BUILD_DIR [SECONDS] [TARGET]..."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seeds import SEEDS

# Of the short run: a few seconds of each.
EXECUTIONS = dict.fromkeys(SEEDS, 20000) | {
    "shards": 5000,
    "journal": 2000,
    "frames": 2000,
    "replies": 3000,
    "ring": 1000,
}


def prepare_corpus(build_dir: Path, target: str, is_fresh: bool) -> Path:
    corpus = build_dir / "corpora" / (f"{target}-short" if is_fresh else target)
    if is_fresh:
        shutil.rmtree(corpus, ignore_errors=True)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]()):
        (corpus / f"seed-{number}").write_bytes(seed)
    return corpus


def fuzz(build_dir: Path, target: str, seconds: int | None) -> bool:
    program = build_dir / "tests/fuzz" / target
    length = (
        [f"-max_total_time={seconds}"] if seconds else ["-seed=1", f"-runs={EXECUTIONS[target]}"]
    )
    result = subprocess.run(
        [
            program,
            *length,
            "-timeout=60",
            "-close_fd_mask=2",  # the daemon's log, but not the sanitizers' reports
            f"-artifact_prefix={build_dir}/{target}-",
            prepare_corpus(build_dir, target, is_fresh=not seconds),
        ],
        env={"UBSAN_OPTIONS": "print_stacktrace=1", **os.environ},
        stderr=subprocess.PIPE,
        errors="replace",
    )
    done = re.search(r"^#(\d+)\s+DONE\s+cov: (\d+)", result.stderr, re.MULTILINE)
    if result.returncode or not done:
        report = [line for line in result.stderr.splitlines() if not re.match(r"#\d+\s", line)]
        print(*report, f"{target}: FAILED; to repeat it, give that input to {program}", sep="\n")
        return False
    print(f"{target}: {done[1]} executions reached {done[2]} edges", flush=True)
    return True


def main(directory: str, *words: str) -> int:
    build_dir = Path(directory).resolve()
    seconds = int(words[0]) if words and words[0].isdecimal() else None
    targets = list(dict.fromkeys(words[seconds is not None :] or SEEDS))
    if seconds == 0 or not set(targets) <= set(SEEDS):
        print(f"expected seconds above 0, and then any of: {' '.join(SEEDS)}", file=sys.stderr)
        return 2

    programs = [f"tests/fuzz/{target}" for target in targets]
    if subprocess.run(["ninja", "--quiet", "-C", build_dir, *programs]).returncode:
        return 1
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda target: fuzz(build_dir, target, seconds), targets))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
