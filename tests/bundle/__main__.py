"""Tests and measures tensorpier on this machine's GPU, and writes report.txt.

Each step may take its share of the time that is left, and is then ended. So a step gets what
earlier ones did not use, and a step that is run alone gets it all.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

import machine
from jobs import Case, Outcome, Runner
from report import Report, Section
from steps import STEPS, Plan, Step, Unavailable

BUNDLE_DIR = Path(__file__).resolve().parents[2]
BUILD_DIR = BUNDLE_DIR / "build"


def parse_arguments() -> argparse.Namespace:
    steps = "".join(f"\n  {step.name:<13}{step.share:>3} s  {step.about}" for step in STEPS)
    parser = argparse.ArgumentParser(
        prog="run",
        description=__doc__,
        epilog=f"steps, with their shares:{steps}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help="default: all of them")
    add("--out", type=Path, metavar="DIR", help="for the report; default: $OUT, else here")
    add("--seconds", type=int, default=sum(s.share for s in STEPS), help="default: %(default)s")
    add("--one-in", type=int, default=1, metavar="N", help="run only every Nth test")
    add("--simulator", action="store_true", help="rehearse, with the simulator as the only GPU")

    options = parser.parse_args()
    if unknown := set(options.steps) - {step.name for step in STEPS}:
        parser.error(f"no such step: {', '.join(sorted(unknown))}")
    if options.seconds < 1 or options.one_in < 1:
        parser.error("--seconds and --one-in must be at least 1")
    return options


def job_variables(simulated: bool) -> dict[str, str]:
    """The tests' own settings, such as TPIER_TEST_SEED, are passed on."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TPIER_") or name.startswith("TPIER_TEST_")
    }
    search_path = [BUILD_DIR / "client/python", Path(__file__).parent, variables.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, search_path)))
    variables["TPIER_TEST_GPU"] = "1"
    if simulated:
        variables["LD_LIBRARY_PATH"] = str(BUILD_DIR / "tests/sim/driver")
        variables |= {"TPIER_SIM_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}
    else:
        # Of ten minutes for each test, so that one which hangs does not use up its step.
        variables["CK_TIMEOUT_MULTIPLIER"] = "0.06"
    return variables


def run_step(step: Step, plan: Plan, runner: Runner) -> Section:
    start = time.monotonic()
    try:
        results = runner.run(step.jobs(plan), plan.workers, plan.seconds)
    except Unavailable as reason:
        return Section(step.name, 0, [Case(step.name, Outcome.SKIPPED, str(reason))])
    cases = [case for result in results for case in result.cases]
    figures = "".join(result.output for result in results).rstrip() if step.measures else ""
    return Section(step.name, time.monotonic() - start, cases, figures)


def run(
    steps: list[Step], programs: list[str], options: argparse.Namespace, report: Report
) -> None:
    deadline = time.monotonic() + options.seconds
    variables = job_variables(report.simulated)

    with machine.opened_gpu(variables) as gpu:
        if gpu.simulated != report.simulated:
            raise machine.Unfit("the libcuda.so.1 that programs find here is the simulator")
        report.facts |= gpu.facts()
        report.save()
        for index, step in enumerate(steps):
            share = step.share / sum(later.share for later in steps[index:])
            seconds = share * (deadline - time.monotonic())
            plan = Plan(programs, gpu.workers, gpu.simulated, seconds, options.one_in)
            report.add(run_step(step, plan, Runner(BUNDLE_DIR, variables)))
            print(report.sections[-1], file=sys.stderr, flush=True)


def main() -> int:
    options = parse_arguments()
    steps = [step for step in STEPS if step.name in options.steps or not options.steps]
    manifest = json.loads((BUNDLE_DIR / "manifest.json").read_text())
    facts = {"Revision": manifest["revision"], **machine.host_facts()}
    if options.one_in > 1:
        facts["Sample"] = f"only one test in {options.one_in}"
    path = (options.out or Path(os.environ.get("OUT") or ".")) / "report.txt"
    report = Report(path, options.simulator, [step.name for step in steps], facts)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        report.save()
    except OSError as error:
        sys.exit(f"run: cannot write the report: {error}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        machine.check_glibc(manifest["glibc"])
        run(steps, manifest["programs"], options, report)
    except machine.Unfit as error:
        report.obstacle = f"Nothing was run, since {error}."
    except KeyboardInterrupt:
        report.obstacle = "The run was interrupted."
    report.save()
    print(f"\n{report.summary()}\nThe whole report is in {path}")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
