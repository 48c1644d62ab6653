"""How `get -o` treats what is at its path."""

import os
import resource
import signal
import stat
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE_S, wait_until
from tensor_files import counting, npy_bytes

NEW = npy_bytes(counting(100))
OLD = b"what was there before"


@pytest.fixture
def tpier(tpier):
    tpier.put("x", NEW)
    return tpier


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    directory = tmp_path_factory.mktemp("preload")
    for name in ["no_tmpfile", "signal_midway"]:
        source = Path(__file__).with_name(f"{name}.c")
        words = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", directory / f"{name}.so", source]
        subprocess.run(words, check=True)
    return directory


def preload(tpier, library):
    variables = tpier.environment
    variables["LD_PRELOAD"] = f"{library} {variables.get('LD_PRELOAD', '')}"
    variables["ASAN_OPTIONS"] = f"{variables.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0"


@pytest.fixture(params=["nameless", "named"])
def temporary(request, tpier):
    """The kind of temporary file that the file system lets tpier make."""
    if request.param == "named":
        preload(tpier, request.getfixturevalue("libraries") / "no_tmpfile.so")
    return request.param


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "out.npy"
    path.write_bytes(OLD)
    return path


def contents_of(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.usefixtures("temporary")
def test_a_new_file_follows_the_umask(tpier, tmp_path):
    tpier.ok("get", "x", "-o", "out.npy", umask=0o027)
    assert contents_of(tmp_path) == {"out.npy": NEW}
    assert mode_of(tmp_path / "out.npy") == 0o640


@pytest.mark.usefixtures("temporary")
def test_a_file_is_replaced_and_keeps_its_mode_and_owner(tpier, tmp_path, old_file):
    old_file.chmod(0o604)
    if os.geteuid() == 0:
        os.chown(old_file, 1234, 5678)
    before = old_file.stat()
    with old_file.open("rb") as reader:
        tpier.ok("get", "x", "-o", old_file)
        assert reader.read() == OLD
    after = old_file.stat()
    assert contents_of(tmp_path) == {"out.npy": NEW}
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode,
        before.st_uid,
        before.st_gid,
    )


@pytest.mark.usefixtures("temporary")
def test_a_failure_leaves_the_old_file_whole(tpier, tmp_path, old_file):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    assert "File too large" in tpier.fails("get", "x", "-o", old_file, preexec_fn=limit_file_size)
    tpier.fails("get", "absent", "-o", old_file)
    tpier.fails("get", "absent", "-o", "other.npy")
    assert contents_of(tmp_path) == {"out.npy": OLD}


def interrupt_get(tpier, path, number):
    """Signals a `get` that has made its temporary file. Returns the files that were there."""
    with tpier.start("get", "late", "--wait", "inf", "-o", path) as process:
        try:
            wait_until(lambda: tpier.json("stats")["clients"] == 2)
            files = contents_of(path.parent)
            process.send_signal(number)
            assert process.wait(PATIENCE_S) == -number
        finally:
            process.kill()
    return files


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_temporary(tpier, tmp_path, old_file, temporary, number):
    meanwhile = interrupt_get(tpier, old_file, number)
    assert temporary == "nameless" or len(meanwhile) == 2
    assert contents_of(tmp_path) == {"out.npy": OLD}


@pytest.mark.usefixtures("temporary")
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_in_mid_write_leaves_the_old_file_whole(tpier, old_file, libraries, number):
    def heed_hang_up():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup

    tpier.put("large", counting(100000))
    preload(tpier, libraries / "signal_midway.so")
    tpier.environment["SIGNAL_MIDWAY"] = str(number.value)
    assert tpier.run("get", "large", "-o", old_file, preexec_fn=heed_hang_up).returncode == -number
    assert old_file.read_bytes() == OLD
    assert number == signal.SIGKILL or list(old_file.parent.iterdir()) == [old_file]


def test_even_sigkill_leaves_no_temporary(tpier, tmp_path, old_file):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no nameless files")
    interrupt_get(tpier, old_file, signal.SIGKILL)
    assert contents_of(tmp_path) == {"out.npy": OLD}


def test_symbolic_links_stay_and_lead_to_the_new_file(tpier, tmp_path, old_file):
    links = tmp_path / "links"
    links.mkdir()
    (links / "first.npy").symlink_to(links / "second")
    (links / "second").symlink_to("../out.npy")
    (links / "dangling.npy").symlink_to("../made")
    tpier.ok("get", "x", "-o", "links/first.npy")
    tpier.ok("get", "x", "-o", "links/dangling.npy")
    assert old_file.read_bytes() == (tmp_path / "made").read_bytes() == NEW
    assert [path.is_symlink() for path in links.iterdir()] == [True] * 3


def test_a_fifo_is_written_in_place(tpier, tmp_path):
    fifo = tmp_path / "fifo.npy"
    os.mkfifo(fifo)
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        tpier.ok("get", "x", "-o", fifo)
        assert reader.read() == NEW
    assert fifo.is_fifo()


def test_a_descriptor_s_name_means_the_open_file(tpier, old_file):
    assert tpier.ok("get", "x", "-o", "/dev/fd/1") == NEW
    with old_file.open("r+b") as file:
        tpier.ok("get", "x", "-o", "/dev/fd/1", stdout=file)
        assert file.read() == NEW


def test_a_wrong_path_fails_before_any_waiting(tpier, tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    for path, cause in [
        ("absent/out.npy", "No such file"),
        ("absent/", "Is a directory"),
        ("", "No such file"),
        ("directory", "Is a directory"),
        ("loop", "symbolic links"),
        ("n" * 300, "too long"),
        ("n/" * 3000, "too long"),
    ]:
        assert cause in tpier.fails("get", "late", "--wait", "inf", "-o", path), path


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_write_protected_file_is_refused(tpier, old_file):
    old_file.chmod(0o444)
    assert "Permission denied" in tpier.fails("get", "x", "-o", old_file)
    assert old_file.read_bytes() == OLD


PRINTING_COMMANDS = [("get", "x"), ("get", "x", "-o", "-"), ("ls",), ("stats", "--json")]


def test_a_closed_pipe_ends_quietly(tpier):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        for words in PRINTING_COMMANDS:
            # Python ignores SIGPIPE, and so passes that on.
            result = tpier.run(*words, stdout=pipe, restore_signals=False)
            assert (result.returncode, result.stderr) == (-signal.SIGPIPE, "")


def test_a_full_or_closed_standard_output_is_a_failure(tpier):
    with open("/dev/full", "wb") as full:
        for words in PRINTING_COMMANDS:
            assert "standard output: No space left" in tpier.fails(*words, stdout=full)
            assert "standard output" in tpier.fails(*words, preexec_fn=lambda: os.close(1))
