"""Completion, typed into a real bash."""

import pytest
from harness import SOURCE_DIR, TPIER
from safetensors.numpy import save
from tensor_files import counting
from terminal import Terminal

SCRIPT = SOURCE_DIR / "client/cli/completion/tpier.bash"
AWKWARD = [
    *["a b", "b'c", 'c"d', "d$(touch pwned)", "e`touch pwned`", "f;touch pwned", "g\\h", "h!x!"],
    *["i*", "j:k=l@m", "k模型", "l{1,2}", "m>pwned", "n'", 'o"', "p$HOME", "q#&|<(~)"],
]


def offered(tpier, line):
    return tpier.text("--complete", line, line.rpartition(" ")[2]).splitlines()


@pytest.fixture
def shell(tpier):
    """Types a line, and gives the words that bash made of it. The program only records them."""
    (tpier.directory / "rc").write_text(f"""
        source {SCRIPT}
        tpier() {{
            if [[ $1 == --complete ]]; then {TPIER} "$@"; else printf '%s\\0' "$@" >words; fi
        }}
        PS1='<$((++n))>' HISTFILE=
    """)
    with Terminal(
        tpier, "--rcfile", "rc", "-i", program="bash", variables={"INPUTRC": "/dev/null"}
    ) as terminal:
        prompts = iter(range(2, 1000))

        def enter(keys):
            terminal.type(keys + "\n")
            prompt = f"<{next(prompts)}>"
            terminal.until(lambda: prompt in terminal.text)
            return (tpier.directory / "words").read_text().split("\0")[:-1]

        terminal.until(lambda: "<1>" in terminal.text)
        yield enter


def test_any_visible_key_completes_to_itself_in_any_quotes(tpier, shell):
    for key in AWKWARD:
        tpier.put(key, counting(1))
    for key in AWKWARD:
        for quote in "", "'", '"':
            assert shell(f"tpier get {quote}{key[0]}\t") == ["get", key], quote
    assert shell("tpier get j:k=\t") == ["get", "j:k=l@m"]
    assert shell("tpier get a\\ \t") == ["get", "a b"]
    assert not (tpier.directory / "pwned").exists()


def test_bash_completes_a_whole_line(tpier, shell):
    tpier.put("run/1/model", save({"layer 1.w": counting(1), "other": counting(1)}))
    tpier.put("x (1)", counting(1))
    tpier.put("x(2)", counting(1))
    (tpier.directory / "weights.npy").touch()
    assert shell("tpier ge\tr\t\t\t--na\tl\t--format=s\t-o wei\t") == [
        *["get", "run/1/model", "--name", "layer 1.w", "--format=safetensors", "-o", "weights.npy"]
    ]
    assert shell("tpier rm x\t(\t") == ["rm", "x(2)"]


def test_candidates(tpier):
    for key in "a/1", "a/2", "b", "-c", "d\x1b[2J", "e\nf", "g\u202e":
        tpier.ok("put", "--", key, "-", pipe_in=save({"t" if key == "b" else "u": counting(1)}))
    assert offered(tpier, "tpier show ") == ["a/", "b"]
    assert offered(tpier, "tpier show -- ") == ["-c", "a/", "b"]
    assert offered(tpier, "tpier --json ls a/") == ["a/1", "a/2"]
    assert offered(tpier, "tpier cp b a/1 --name ") == ["t"]
    assert offered(tpier, "tpier cp b a/1 --into-name ") == ["u"]
    assert offered(tpier, "tpier rm --channel ") == []
    assert offered(tpier, "tpier st") == ["stats", "stop"]
    assert offered(tpier, "tpier put --t") == ["--ttl"]


def test_it_asks_the_daemon_on_the_line_and_starts_none(tpier, offline, runtime_dir):
    tpier.put("x", counting(1))
    path = tpier.environment["TPIER_SOCKET"]
    assert offered(offline, f"tpier --socket {path} get ") == ["x"]
    assert offered(offline, f"tpier get --socket='{path}' ") == ["x"]
    assert offline.run("--complete", "tpier put ", "").stdout == b""
    assert not (runtime_dir / "tensorpier").exists()
