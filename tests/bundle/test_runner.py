"""The bundle's runner, in the troubles that a rehearsal does not meet."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import steps
from harness import BUILD_DIR, PATIENCE_S, wait_until
from jobs import Case, Job, Outcome, Runner, members_of
from report import Report, Section

# Each passes one test, as check would log it, and then does its worst.
PROGRAMS = {
    "test_conformance": "exit 0",
    "test_gpu_crash": "echo 'its last words'; kill -SEGV $$",
    "test_device_hang": 'echo $$ >"$0.pid"; timeout 999 sleep 999',  # in a group of its own
    "test_others": 'echo "a/b.c:9:S:suite:second:1: skipped: needs two GPUs" >>"$CK_LOG_FILE_NAME"',
}


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def bundle(tmp_path, simulator_dir):
    """The real runner and simulator, with scripts for suites."""
    if not simulator_dir:
        pytest.skip("needs the simulator")
    shutil.copytree(Path(__file__).parent, tmp_path / "tests/bundle")
    shutil.copy(Path(__file__).with_name("run"), tmp_path)
    (tmp_path / "build/tests/sim").mkdir(parents=True)
    (tmp_path / "build/tests/sim/driver").symlink_to(simulator_dir)
    for name, text in PROGRAMS.items():
        passing = 'echo "a/b.c:7:P:suite:first:0: Passed" >>"$CK_LOG_FILE_NAME"'
        write_script(tmp_path / "build" / name, f"{passing}\n{text}")
    manifest = {"revision": "none", "glibc": [2, 17], "programs": list(PROGRAMS)}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    return tmp_path


def run(bundle, *words, **variables):
    variables = os.environ | {"PYTHON": sys.executable, "OUT": str(bundle / "out")} | variables
    result = subprocess.run([bundle / "run", *words], env=variables, timeout=PATIENCE_S)
    assert os.listdir(bundle / "out") == ["report.txt"]
    return result.returncode, (bundle / "out/report.txt").read_text()


def outcomes_in(report):
    names = [step.name for step in steps.STEPS]
    rows = [line.split() for line in report.splitlines()]
    return {row[0]: row[1] for row in rows if row and row[0] in names}


def test_it_goes_on_after_a_crash(bundle):
    status, report = run(bundle, "--simulator", "system", "sharing", "conformance", "sanitizer")

    assert status == 1
    assert list(outcomes_in(report).items()) == [
        ("conformance", "PASSED"),
        ("sharing", "FAILED"),
        ("sanitizer", "SKIPPED"),
        ("system", "PASSED"),
    ]
    for text in ["NOT PASSED", "not on a GPU", "status -11", "its last words", "needs two GPUs"]:
        assert text in report


def test_skips_alone_do_not_fail_it(bundle):
    assert run(bundle, "--simulator", "system", "sanitizer")[0] == 0


def test_the_simulator_never_passes_for_a_gpu(bundle, simulator_dir):
    status, report = run(bundle, "conformance", LD_LIBRARY_PATH=str(simulator_dir))

    assert (status, outcomes_in(report)) == (1, {"conformance": "NOT"})
    assert "is the simulator" in report


def test_a_hang_is_ended_whole_and_keeps_its_results(bundle):
    runner = Runner(bundle, dict(os.environ))
    pid_file = bundle / "build/test_device_hang.pid"
    job = steps.check_job("test_device_hang", "0/1", [])

    def end_once_it_hangs():
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        wait_until(lambda: any(map(leads_a_group, members_of(int(pid_file.read_text())))))
        runner.deadline = 0

    def leads_a_group(pid):
        return os.getpgid(pid) != os.getsid(pid)

    threading.Thread(target=end_once_it_hangs).start()
    hung, unstarted = runner.run([job, job], 1, PATIENCE_S)

    assert [case.outcome for case in hung.cases] == [Outcome.PASSED, Outcome.UNFINISHED]
    assert "after suite: first[0]" in hung.cases[1].detail
    assert "no time was left" in unstarted.cases[0].detail
    wait_until(lambda: not members_of(int(pid_file.read_text())))


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ("exit 0", Outcome.PASSED),
        ("echo '========= Invalid __global__ write'; exit 86", Outcome.FAILED),
        ("echo '========= Error: Device not supported'; exit 1", Outcome.SKIPPED),
    ],
)
def test_the_sanitizers_verdict_counts(tmp_path, monkeypatch, ending, outcome):
    # Its stand-in runs a real suite, in the one process that the real tool would watch.
    write_script(tmp_path / "compute-sanitizer", f'shift 8; "$@" >/dev/null || exit; {ending}')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "build").mkdir()
    (tmp_path / "build/test_device_text").symlink_to(BUILD_DIR / "tests/test_text")

    jobs = steps.sanitized_kernels(steps.Plan(["test_device_text"], 1, False, PATIENCE_S))
    results = Runner(tmp_path, dict(os.environ)).run(jobs, 1, PATIENCE_S)
    assert {job.command[2] for job in jobs} == {"memcheck", "racecheck", "synccheck"}
    assert Section("", 0, [case for each in results for case in each.cases]).outcome == outcome


def test_the_shards_of_a_suite_cover_it_once(tmp_path):
    (tmp_path / "build").symlink_to(BUILD_DIR)

    def names(shards):
        jobs = [steps.check_job("tests/test_views", shard, []) for shard in shards]
        results = Runner(tmp_path, dict(os.environ)).run(jobs, 2, PATIENCE_S)
        return [[case.name for case in result.cases] for result in results]

    (whole,) = names(["0/1"])
    assert len(whole) > 10
    assert names(steps.Plan([], 3, False, 0).shards(3)) == [whole[0::3], whole[1::3], whole[2::3]]
    assert names(steps.Plan([], 2, False, 0, one_in=3).shards(2)) == [whole[0::6], whole[3::6]]


def test_pytest_runs_what_needs_a_gpu_and_excuses_missing_packages(tmp_path):
    (tmp_path / "hypothesis.py").write_text("raise ImportError(\"No module named 'hypothesis'\")")
    (tmp_path / "test_a.py").write_text("import hypothesis")
    (tmp_path / "test_b.py").write_text("import nothing_of_this_name")
    (tmp_path / "test_c.py").write_text(
        "import pytest\n"
        "@pytest.fixture\ndef gpu(): pass\n"
        "def test_on_the_host(): pass\n"
        "def test_right(gpu): pass\n"
        "def test_wrong(gpu): assert 1 == 2\n"
    )
    jobs = steps.pytest_jobs(steps.Plan([], 2, False, 0), ".")
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    results = Runner(tmp_path, variables).run(jobs, 2, PATIENCE_S)

    assert [(case.name, case.outcome) for result in results for case in result.cases] == [
        ("test_a.py", Outcome.SKIPPED),
        ("test_b.py", Outcome.FAILED),
        ("test_c.py::test_right", Outcome.PASSED),
        ("test_c.py::test_wrong", Outcome.FAILED),
    ]


@pytest.mark.parametrize("simulated", [False, True])
def test_only_a_gpu_gives_figures(tmp_path, simulated):
    report = Report(tmp_path / "report.txt", simulated, ["records"], {})
    report.add(Section("records", 1, [Case("bench", Outcome.PASSED)], "12.5 µs"))

    assert ("12.5 µs" in report.path.read_text()) != simulated


def test_a_missing_program_or_an_empty_step_fails(tmp_path):
    (result,) = Runner(tmp_path, {}).run([Job("absent", ["./absent"])], 1, PATIENCE_S)

    assert Section("", 0, result.cases).outcome == Section("", 0, []).outcome == Outcome.FAILED


def test_the_whole_run_leaves_room_within_eight_minutes():
    assert sum(step.share for step in steps.STEPS) <= 8 * 60 - 30
