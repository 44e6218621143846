"""Two hosts, as network namespaces joined by a virtual cable, through the shipped launch config."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.support import BASE, ROOT, assert_same_run, train, train_forked, wait_until, weights

OPTIONS = ["--train.micro_batch_size", "8", "--model.norm", "false", "--train.threads", "1"]


class Hosts:
    def __init__(self):
        self.names, self.started = [f"trainlib-{os.getpid()}-{rank}" for rank in (0, 1)], []

    def ip(self, words, check=True):
        subprocess.run(["ip", *words.split()], check=check, capture_output=True)

    def connect(self):
        for name in self.names:
            self.ip(f"netns add {name}")
        self.ip(f"-n {self.names[0]} link add wire type veth peer name wire netns {self.names[1]}")
        for rank, name in enumerate(self.names):
            self.ip(f"-n {name} address add 192.0.2.{rank + 1}/24 dev wire")
            self.ip(f"-n {name} link set wire up"), self.ip(f"-n {name} link set lo up")

    def launch(self, *arguments, folders=(".", "."), **environment):
        for rank, name in enumerate(self.names):
            command = ["ip", "netns", "exec", name, Path(sys.executable).with_name("accelerate")]
            command += ["launch", "--config_file", ROOT / "launch/multi_machine.yaml", "--quiet"]
            command += ["--main_process_ip", "192.0.2.1", "--machine_rank", str(rank)]
            process = subprocess.Popen(
                [*command, ROOT / "train.py", *BASE, *OPTIONS, "--output_dir", "run", *arguments],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"} | environment,
                cwd=folders[rank],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            self.started.append(process)
        return self.started[-2:]


def kill_host(launcher):
    with suppress(psutil.NoSuchProcess):
        for process in [launcher, *psutil.Process(launcher.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        pytest.skip("needs `ip`, from iproute2")
    hosts = Hosts()
    try:
        try:
            hosts.connect()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        yield hosts
    finally:
        for launcher in hosts.started:
            if launcher.poll() is None:
                kill_host(launcher)
        for name in hosts.names:
            hosts.ip(f"netns delete {name}", check=False)


def finish(launchers):
    output = "".join(launcher.communicate(timeout=120)[0] for launcher in launchers)
    return [launcher.returncode for launcher in launchers], output


@pytest.mark.system
def test_a_dead_host_and_a_cut_link_end_in_errors_and_the_run_comes_out_the_same(hosts):
    launchers = hosts.launch(TOY_DELAY="0.1")
    wait_until(Path("run/checkpoints/step-00000013").exists)
    kill_host(launchers[1])
    statuses, output = finish(launchers)
    assert 0 not in statuses and "another process has ended" in output, output

    launchers = hosts.launch("--train.timeout", "10s", TOY_DELAY="0.1")
    wait_until(Path("run/checkpoints/step-00000026").exists)
    hosts.ip(f"-n {hosts.names[1]} link set wire down")
    statuses, output = finish(launchers)
    assert 0 not in statuses and "did not answer within train.timeout" in output, output
    hosts.ip(f"-n {hosts.names[1]} link set wire up")

    statuses, output = finish(hosts.launch())
    assert statuses == [0, 0] and "Resuming at step 26" in output, output
    train_forked("whole", *OPTIONS, processes=2)
    assert_same_run("run", "whole")
    torch.testing.assert_close(weights("run"), weights(train("one", *OPTIONS)))


@pytest.mark.system
def test_a_folder_that_the_hosts_do_not_share_is_refused(hosts):
    Path("other").mkdir()
    statuses, output = finish(hosts.launch(folders=(".", "other")))
    assert 0 not in statuses and "file system that all machines share" in output, output
    assert not list(Path().rglob("run"))
