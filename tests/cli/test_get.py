"""What `get` selects: names, slices, formats and waiting."""

import random

import ml_dtypes
import numpy as np
import pytest
from harness import PATIENCE_S, wait_until
from indexing import random_index, spell
from safetensors.numpy import save
from tensor_files import counting, npy_bytes, packed_npy

ARRAY = counting(4, 5, 6)
TENSORS = {"w": counting(4, 5, dtype="float32"), "b": counting(4)}
MODEL = save(TENSORS, metadata={"step": "7"})


@pytest.mark.parametrize("seed", range(4))
def test_random_slices_match_numpy(tpier, device, seed):
    rng = random.Random(seed)
    array = counting(*(rng.randint(1, 7) for _ in range(seed + 1)))
    tpier.put("x", array, "--device", device)
    for _ in range(20):
        index = random_index(rng, array.shape)
        assert tpier.get("x", "--slice", spell(index)) == packed_npy(array[index]), spell(index)


def test_slices_as_people_type_them(tpier):
    tpier.put("x", ARRAY)
    vast = 10**30
    for text, index in {
        "1:3,::-1": np.s_[1:3, ::-1],
        " 1 : 3 ,\t:: -1 \r\n": np.s_[1:3, ::-1],
        "-1": -1,
        "+1,": 1,
        "1,2,3": (1, 2, 3),
        "1,2,3,...": (1, 2, 3),
        "::": np.s_[::],
        "None:2:None": np.s_[:2],
        "np.newaxis,...,None": np.s_[None, ..., None],
        "3:1": np.s_[3:1],
        f"-{vast}:{vast}": np.s_[-vast:vast],
        f"::{vast},::-{vast}": np.s_[::vast, ::-vast],
        f":{-(1 << 63)}": np.s_[: -(1 << 63)],
    }.items():
        assert tpier.get("x", "--slice", text) == packed_npy(ARRAY[index]), text


def test_a_slice_may_drop_and_add_every_axis(tpier):
    array = counting(2, *[1] * 31)
    tpier.put("x", array)
    index = (None,) * 32 + (-1,) * 32
    assert tpier.get("x", "--slice", spell(index)) == packed_npy(array[index])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("a", "at 'a'"),
        ("1;2", "at ';2'"),
        ("1 2", "at '2'"),
        ("1.5", "at '.5'"),
        ("1,,2", "at ',2'"),
        ("1:2:3:4", "at ':4'"),
        ("0x10", "at 'x10'"),
        ("\N{MINUS SIGN}1", "at '\N{MINUS SIGN}1'"),
        ("::0", "step cannot be zero"),
        ("...,...", "only once"),
        ("[0,2]", "brackets"),
        ("0," * 66, "too many"),
    ],
)
def test_a_malformed_slice_is_wrong_usage(offline, text, cause):
    assert cause in offline.misused("get", "x", "--slice", text)


def test_a_slice_that_does_not_fit_names_the_tensor(tpier):
    tpier.put("model", MODEL)
    for text, cause in [
        ("0,5", "index 5"),
        ("-5", "index -5"),
        ("0,0,0", "too many indices: 3 for shape (4, 5)"),
        ("None," * 31, "limit of 32"),
    ]:
        message = tpier.fails("get", "model", "--name", "w", "--slice", text)
        assert "key 'model': tensor 'w'" in message
        assert cause in message


def test_a_name_takes_one_tensor_without_the_metadata(tpier, tmp_path, device):
    tpier.put("model", MODEL, "--device", device)
    tpier.ok("get", "model", "--name", "w", "-o", "w.npy")
    assert (tmp_path / "w.npy").read_bytes() == npy_bytes(TENSORS["w"])
    tpier.ok("get", "model", "--name", "w", "--slice", "::-2", "-o", "w.safetensors")
    assert (tmp_path / "w.safetensors").read_bytes() == save({"w": TENSORS["w"][::-2].copy()})


def test_the_only_tensor_needs_no_name(tpier):
    tpier.put("model", save({"w": ARRAY}, {"step": "7"}))
    assert tpier.get("model", "--slice", "1") == save({"w": ARRAY[1]}, {"step": "7"})
    assert tpier.get("model", "--format", "npy") == npy_bytes(ARRAY)


def test_a_tensor_must_be_chosen_and_exist(tpier):
    tpier.put("model", MODEL)
    tpier.put("nothing", save({}))
    assert "no tensor 'x'" in tpier.fails("get", "model", "--name", "x")
    assert "2 tensors; choose one, such as --name" in tpier.fails("get", "model", "--slice", "0")
    assert ".npy holds one tensor" in tpier.fails("get", "model", "-o", "model.npy")
    assert "no tensors" in tpier.fails("get", "nothing", "-o", "nothing.npy")
    assert "'absent'" in tpier.fails("get", "absent")


def test_the_extension_or_else_the_record_tells_the_format(tpier, tmp_path):
    brain = counting(3, dtype=ml_dtypes.bfloat16)
    tpier.put("array", ARRAY)
    tpier.put("model", MODEL)
    tpier.put("brain", save({"": brain}))
    (tmp_path / "v1.0").mkdir()
    for key, path, words, expected in [
        ("array", "A.SafeTensors", [], save({"": ARRAY})),
        ("array", "v1.0/plain", [], npy_bytes(ARRAY)),
        ("array", ".hidden", [], npy_bytes(ARRAY)),
        ("array", "v1.0/.hidden", [], npy_bytes(ARRAY)),
        ("array", "v1.0/é 层 1.NPY", [], npy_bytes(ARRAY)),
        ("array", "a.bin", ["--format", "npy"], npy_bytes(ARRAY)),
        ("model", "plain", [], MODEL),
        ("model", "plain", ["--name", "b"], npy_bytes(TENSORS["b"])),
        ("brain", "plain", [], save({"": brain})),
    ]:
        tpier.ok("get", key, "-o", path, *words)
        assert (tmp_path / path).read_bytes() == expected, (key, path)


def test_an_unknown_format_is_wrong_usage(offline):
    assert ".npy, .safetensors or .png" in offline.misused("get", "x", "-o", "x.npz")
    assert "'csv'" in offline.misused("get", "x", "-o", "x", "--format", "csv")
    assert "needs -o" in offline.misused("get", "x", "--format", "npy")


@pytest.mark.parametrize("seconds", ["600", "inf"])
def test_waiting_ends_when_the_key_comes(tpier, seconds):
    with tpier.start("get", "late", "--wait", seconds, "-o", "-") as process:
        try:
            wait_until(lambda: tpier.json("stats")["clients"] == 2)
            tpier.put("late", ARRAY)
            assert process.communicate(timeout=PATIENCE_S) == (npy_bytes(ARRAY), b"")
        finally:
            process.kill()


def test_waiting_in_vain_fails(tpier):
    assert "'late'" in tpier.fails("get", "late", "--wait", "0.01")


@pytest.mark.parametrize("seconds", ["", "-1", "nan", "5s", "1,5"])
def test_a_malformed_wait_is_wrong_usage(offline, seconds):
    assert "expected seconds" in offline.misused("get", "x", "--wait", seconds)
