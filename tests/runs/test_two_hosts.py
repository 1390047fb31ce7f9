"""`multi_node.yaml` between two network namespaces of this machine, which only a veth pair joins."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from helpers import ACCELERATE, ROOT, argv, losses, sprout, uneven_pairs, uneven_rows, weights, write_jsonl

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not os.environ.get("SPROUT_TEST_HOSTS"), reason="set SPROUT_TEST_HOSTS, as root with iproute2"),
]
ADDRESSES = ["10.200.0.1", "10.200.0.2"]


def ip(*words):
    subprocess.run(["ip", *words], check=True)


class Hosts:
    def __init__(self):
        self.names, self.launchers = [f"sprout-{os.getpid()}-{rank}" for rank in range(2)], []

    def launch(self, *words, **flags):
        self.launchers = []
        for rank, name in enumerate(self.names):
            command = ["ip", "netns", "exec", name, ACCELERATE, "launch"]
            command += argv(config_file=ROOT / "recipes/accelerate/multi_node.yaml", num_processes=2)
            command += argv(machine_rank=rank, main_process_ip=ADDRESSES[0])
            command += argv("-m", "sprout_hf", *words, device="cpu", **flags)
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
            with Path(f"{rank}.log").open("w") as log:
                self.launchers.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))

    def finish(self):
        assert [launcher.wait(400) for launcher in self.launchers] == [0, 0], self.logs()

    def kill_once_there_is(self, path, rank):
        """Kill all of one host's processes, and expect the other host to stop and say why."""
        deadline = time.monotonic() + 400
        while not Path(path).exists():
            assert time.monotonic() < deadline and self.launchers[0].poll() is None, self.logs()
            time.sleep(0.01)
        self.kill(self.launchers[rank])
        assert self.launchers[1 - rank].wait(120) != 0
        assert "error: another process of this job has stopped" in Path(f"{1 - rank}.log").read_text(), self.logs()

    def kill(self, launcher):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(launcher.pid)
            for own in [*process.children(recursive=True), process]:
                own.kill()
        launcher.wait()

    def logs(self):
        return "\n".join(Path(f"{rank}.log").read_text()[-4000:] for rank in range(2))


@pytest.fixture
def hosts():
    pair = Hosts()
    try:
        for name in pair.names:
            ip("netns", "add", name)
        ip("-n", pair.names[0], "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", pair.names[1])
        for name, address in zip(pair.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield pair
    finally:
        for launcher in pair.launchers:
            if launcher.poll() is None:
                pair.kill(launcher)
        for name in pair.names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.parametrize(("method", "killed"), [("sft", 1), ("dpo", 0)])
def test_training_survives_a_lost_host_and_has_one_processs_losses(hosts, tuned, method, killed):
    flags = {"model_name_or_path": tuned, "max_steps": 60, "save_steps": 10, "logging_steps": 10}
    flags["dataset_name"] = write_jsonl("rows.jsonl", uneven_rows(50) if method == "sft" else uneven_pairs(50))
    sprout(method, output_dir="one", per_device_train_batch_size=4, **flags)
    flags |= {"output_dir": "two", "per_device_train_batch_size": 2, "resume": True}
    hosts.launch(method, **flags)
    hosts.kill_once_there_is("two/checkpoint-10", killed)
    assert not Path("two/model.safetensors").exists()
    hosts.launch(method, **flags)
    hosts.finish()
    one, two = ([line["loss"] for line in losses(run) if "loss" in line] for run in ("one", "two"))
    assert len(one) >= 6 and two == pytest.approx(one, abs=1e-3)
    torch.testing.assert_close(weights("two"), weights("one"), atol=1e-3, rtol=0)


def test_predictions_survive_a_lost_host(hosts, labeller):
    Path("in.txt").write_text("\n".join(f"The {('cat', 'rose')[number % 2]} {number}" for number in range(8000)))
    sprout("predict", labeller, "in.txt", out="one")
    hosts.launch("predict", labeller, "in.txt", out="two")
    hosts.kill_once_there_is("two/part-000001.parquet", 1)
    assert 0 < len(pd.read_parquet("two")) < 8000
    hosts.launch("predict", labeller, "in.txt", out="two")
    hosts.finish()
    pd.testing.assert_frame_equal(pd.read_parquet("two"), pd.read_parquet("one"), atol=1e-3)
