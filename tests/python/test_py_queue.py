"""tp.Queue, beside the queue that it replaces."""

import collections
import dataclasses
import gc
import multiprocessing
import os
import pickle
import queue
import signal
import time

import numpy as np
import pytest
import tensorpier as tp
from harness import PATIENCE_S, wait_until

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Sample:
    name: str
    pixels: object


@pytest.fixture(params=[multiprocessing.Queue, tp.Queue], ids=["multiprocessing", "tensorpier"])
def make(request, pier):
    return request.param


def through(item):
    q = tp.Queue()
    q.put(item)
    return q.get(timeout=PATIENCE_S)


def test_it_has_the_same_methods():
    theirs = {name for name in dir(type(multiprocessing.Queue())) if not name.startswith("_")}
    assert theirs == {name for name in dir(tp.Queue) if not name.startswith("_")}


def test_a_bounded_queue_fills_and_empties(make):
    q = make(2)
    assert (q.qsize(), q.empty(), q.full()) == (0, True, False)
    q.put("a")
    q.put_nowait("b")
    assert (q.qsize(), q.full()) == (2, True)
    for put in (q.put_nowait, lambda it: q.put(it, timeout=0.01), lambda it: q.put(it, True, -1)):
        with pytest.raises(queue.Full):
            put("c")
    assert [q.get(), q.get(timeout=PATIENCE_S)] == ["a", "b"]
    for get in (q.get_nowait, lambda: q.get(timeout=0.01), lambda: q.get(False, 99)):
        with pytest.raises(queue.Empty):
            get()


def test_a_closed_queue_refuses(make):
    q = make()
    with pytest.raises(AssertionError, match="not closed"):
        q.join_thread()
    q.close()
    q.close()
    q.join_thread()
    for call in (lambda: q.put(1), q.get):
        with pytest.raises(ValueError, match="is closed"):
            call()


def test_it_is_pickled_only_for_a_child(make):
    with pytest.raises(RuntimeError, match="through inheritance"):
        pickle.dumps(make())


def test_an_unbounded_queue_takes_many(pier):
    q = tp.Queue()
    for i in range(5000):
        q.put_nowait(i)
    assert q.qsize() == 5000
    assert [q.get_nowait() for _ in range(5000)] == list(range(5000))


@pytest.mark.parametrize(
    "item", [None, 0, "", "ü\n", b"x" * 100_000, Point(1, {2: {3}}), Sample("a", 1.5), int, 1j]
)
def test_an_object_comes_back_as_it_was(pier, item):
    got = through(item)
    assert (type(got), got) == (type(item), item)


def test_an_unpicklable_object_is_refused_at_once(pier):
    q = tp.Queue()
    with pytest.raises((pickle.PicklingError, AttributeError)):
        q.put([np.ones(1000), lambda: 0])
    assert q.empty()


BASE = np.arange(6000).reshape(20, 300)
ARRAYS = {
    "rows": BASE,
    "small": BASE[0, :3],
    "empty": BASE[:0],
    "scalar": np.array(3.5),
    "fortran": np.asfortranarray(BASE),
    "strided": BASE[::-2, ::3],
    "broadcast": np.broadcast_to(BASE[0], (4, 300)),
    "bool": BASE % 2 == 0,
    "complex": BASE * 1j,
    "big-endian": BASE.astype(">f4"),
    "long double": BASE.astype("g"),
    "text": BASE.astype("U5")[:, ::2],
    "dates": BASE.astype("M8[s]"),
    "structured": BASE.view([("a", "i4"), ("b", "f4")]),
    "objects": BASE.astype(object),
    "masked": np.ma.masked_greater(BASE, 100),
}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_an_array_comes_back_as_it_was(pier, array):
    got = through(Sample("a", array)).pixels
    assert (type(got), got.dtype, got.shape) == (type(array), array.dtype, array.shape)
    assert got.tolist() == array.tolist()
    assert got.flags.writeable
    assert got.flags.f_contiguous == array.flags.f_contiguous


def test_an_array_is_a_snapshot_in_shared_memory(pier):
    q = tp.Queue()
    for source in (np.zeros(1000), pier.zeros(1000).numpy()):
        q.put([source, source])
        source[:] = 1
        first, second = q.get()
        assert first is second
        assert not first.any()
        pier.put("shared", first, copy=False)


def test_torch_tensors_come_back_as_they_were(pier, torch):
    item = {
        "plain": torch.arange(6),
        "bfloat16": torch.ones(3, 500, dtype=torch.bfloat16),
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "leaf": torch.ones(3, requires_grad=True),
        "parameter": torch.nn.Parameter(torch.rand(4)),
        "conjugate": torch.tensor([1j, 2]).conj(),
        "scalar": torch.tensor(True),
        "empty": torch.ones(0, 3),
    }
    for (name, sent), got in zip(item.items(), through(item).values(), strict=True):
        facts = [(type(t), t.dtype, t.stride(), t.requires_grad) for t in (sent, got)]
        assert facts[0] == facts[1], name
        assert torch.equal(sent, got), name
    assert through(torch.eye(3).to_sparse()).to_dense().equal(torch.eye(3))


def double(tasks, results):
    for number, array in iter(tasks.get, None):
        array *= 2
        results.put((number, array))


@pytest.mark.isolated
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_share_it_and_their_items_outlive_them(pier, method):
    tasks, results = tp.Queue(4), tp.Queue()
    tasks.put((0, np.zeros(1000, int)))
    context = multiprocessing.get_context(method)
    workers = [context.Process(target=double, args=[tasks, results]) for _ in range(2)]
    for worker in workers:
        worker.start()
    for task in [*((i, np.full(1000, i)) for i in range(1, 100)), None, None]:
        tasks.put(task, timeout=PATIENCE_S)
    for worker in workers:
        worker.join(PATIENCE_S)
        assert worker.exitcode == 0
    got = dict(results.get_nowait() for _ in range(100))
    assert {i: np.unique(array).item() for i, array in got.items()} == {
        i: 2 * i for i in range(100)
    }


def put_for_ever(q):
    while True:
        q.put(np.full(100_000, os.getpid()))


@pytest.mark.isolated
def test_killed_producers_tear_and_block_nothing(pier):
    q = tp.Queue(4)
    for round_ in range(10):
        producer = multiprocessing.get_context("fork").Process(target=put_for_ever, args=[q])
        producer.start()
        for _ in range(round_ + 1):
            assert np.unique(q.get(timeout=PATIENCE_S)).tolist() == [producer.pid]
        producer.kill()
        producer.join()
        while not q.empty():
            assert np.unique(q.get_nowait()).tolist() == [producer.pid]


@pytest.mark.isolated
def test_it_goes_with_its_last_holder(pier):
    q = tp.Queue()
    q.put(np.ones(1 << 20))
    holder = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
    holder.start()
    del q
    gc.collect()
    time.sleep(0.1)
    assert pier.stats()["channels"] == 1
    holder.kill()
    wait_until(lambda: (pier.stats()["channels"], pier.stats()["blocks"]) == (0, 0))
