"""examples/weights_trainer.py and weights_server.py, scaled down."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

import pytest
import tensorpier as tp
from harness import PATIENCE_S, SOURCE_DIR, wait_until
from loading import torch

SERVER = SOURCE_DIR / "examples/weights_server.py"
FORK = multiprocessing.get_context("fork")

follow = runpy.run_path(str(SERVER))["follow"]
trainer = runpy.run_path(str(SOURCE_DIR / "examples/weights_trainer.py"))
make_model, train = trainer["make_model"], trainer["train"]

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@contextlib.contextmanager
def running(target, *arguments, status=0):
    process = FORK.Process(target=target, args=arguments)
    process.start()
    try:
        yield
        process.join(3 * PATIENCE_S)
        assert process.exitcode == status
    finally:
        process.kill()


def check_until(last_step, half):
    torch.set_num_threads(1)
    for step, shards in follow(tp.connect(), half):
        assert all((shard.torch() == (-1) ** half * (step % 256)).all() for shard in shards)
        if step == last_step:
            return


def test_no_server_sees_two_versions_mixed(pier):
    with running(check_until, 39, 0), running(check_until, 39, 1):
        train(make_model(2), 40, 0)
    assert len(pier.get("weights")) == 290


def test_memory_is_flat_over_1000_versions(pier):
    """With one server in step, the store holds one version and its half, whatever the step."""
    model = make_model(2)[:4]
    server = follow(pier, 0)
    samples = []
    for _ in range(10):
        train(model, 100, 0)
        assert next(server)[0] == 99
        wait_until(lambda: pier.stats()["clients"] == 1)
        stats = pier.stats()
        files = len(os.listdir(f"/proc/{stats['pid']}/fd"))
        samples.append((stats["host_bytes_used"], stats["host_bytes_resident"], files))
    for series in zip(*samples, strict=True):
        assert max(series[5:]) <= max(series[:5])


class Fatal:
    """Kills the process that comes to copy it."""

    def __dlpack__(self, **options):
        os.kill(os.getpid(), signal.SIGKILL)

    def __dlpack_device__(self):
        return 1, 0


def test_a_kill_during_a_write_leaves_the_old_version(pier):
    model = make_model(2)
    train(model, 4, 0)
    version = pier.get_record("weights").version
    used = pier.stats()["host_bytes_used"]

    model.register_state_dict_post_hook(lambda _, state, *rest: state.update({"145": Fatal()}))
    with running(train, model, 1, 0, status=-signal.SIGKILL):
        pass
    wait_until(lambda: pier.stats()["host_bytes_used"] <= used)
    assert pier.get_record("weights").version == version
    with running(check_until, 3, 0):
        pass


def test_a_restarted_server_needs_no_new_version_and_no_trainer(pier):
    train(make_model(2), 4, 0)
    for _ in range(2):
        with subprocess.Popen([sys.executable, SERVER, "1"], stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline() == b"step 3: the weights are {-3.0}\n"
            finally:
                server.kill()
