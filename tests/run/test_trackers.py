"""The real MLflow on a local store, the real W&B offline, and trackers that fail."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from accelerate.tracking import GeneralTracker
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainlib as tl
from tests.support import column, fork, history, summary, train_forked, write_recipe
from trainlib.report import trackers

pytestmark = pytest.mark.slow

# This makes a group whose name joins several with "+".
GROUPS = "--optimizer.paramwise_options.bias_decay_mult 0 "
GROUPS += "--optimizer.paramwise_options.norm_decay_mult 0 --optimizer.weight_decay 0.1"


@pytest.fixture
def mlflow():
    pytest.importorskip("mlflow")
    return {
        "MLFLOW_TRACKING_URI": Path("store").absolute().as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }


def read_mlflow():
    import mlflow

    client, runs = mlflow.MlflowClient(), []
    for experiment in client.search_experiments():
        for run in client.search_runs([experiment.experiment_id], order_by=["start_time"]):
            losses = client.get_metric_history(run.info.run_id, "val/loss")
            facts = {"project": experiment.name, "name": run.info.run_name}
            facts |= {"status": run.info.status, "losses": {m.step: m.value for m in losses}}
            runs.append(facts | run.data.to_dictionary())
    return runs


def test_mlflow_has_one_run_across_stops_and_a_change(mlflow):
    def launch(folder, *options, **how):
        _, output = train_forked(folder, "--log.trackers mlflow", GROUPS, *options, **how, **mlflow)
        assert "has missed" not in output
        return fork(read_mlflow, **mlflow)[2][0]

    (run,) = launch("a", fault="SIGTERM train 17")
    assert run["status"] == "KILLED"
    (run,) = launch("a", fault="raise train 12")
    assert run["status"] == "FAILED"
    (run,) = launch("a", "--resume latest --train.epochs 4")
    assert run["status"] == "FINISHED" and run["losses"] == column("a", "val/loss")
    assert (run["params"]["train.epochs"], run["tags"]["now.train.epochs"]) == ("3", "4")
    (joined,) = {name for row in history("a") for name in row if "+" in name}
    assert joined == "lr/norm+bias" and run["metrics"]["lr.norm_bias"] == 1e-3

    runs = launch("a", "--resume never --train.epochs 1")
    assert [(run["project"], run["name"]) for run in runs] == [(Path.cwd().name, "a")] * 2


def test_a_run_goes_on_when_mlflow_has_lost_it(mlflow):
    train_forked("a", "--log.trackers mlflow", fault="SIGTERM train 17", **mlflow)
    Path("store").rename("gone")
    assert "no longer has the run" in train_forked("a", "--log.trackers mlflow", **mlflow)[1]


def delete_the_experiment():
    import mlflow

    mlflow.delete_experiment(mlflow.get_experiment_by_name(Path.cwd().name).experiment_id)


def test_a_deleted_experiment_gives_a_message_whose_advice_works(mlflow):
    train_forked("a", "--log.trackers mlflow", fault="SIGTERM train 17", **mlflow)
    fork(delete_the_experiment, **mlflow)
    statuses, output = train_forked("a", "--log.trackers mlflow", succeeds=False, **mlflow)
    assert statuses == [2] and "MLFLOW_EXPERIMENT_NAME" in output and "Traceback" not in output
    train_forked("a", "--log.trackers mlflow", MLFLOW_EXPERIMENT_NAME="another", **mlflow)


def test_an_mlflow_server_that_is_away_gets_one_row_and_one_try_at_the_end(mlflow):
    requests = []

    class Unavailable(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self.path)
            self.send_error(503)

        do_GET = do_POST

    with HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hook = "import mlflow\ndef on_run_before():\n"
        hook += f"    mlflow.set_tracking_uri('http://127.0.0.1:{server.server_port}')\n"
        mlflow |= {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": 1, "NO_PROXY": "127.0.0.1"}
        train_forked("a", write_recipe(hook), "--log.trackers mlflow", **mlflow)
        server.shutdown()
    is_a_row = [path.endswith("log-batch") for path in requests]
    assert is_a_row == [True, True, False]  # MLflow itself retries the row once.


class Flaky(GeneralTracker):
    """Each call during an outage takes `wait` seconds of the clock, and fails."""

    name, requires_logging_directory, tracker = "flaky", False, None

    def __init__(self, clock, outages, wait):
        self.clock, self.outages, self.wait = clock, outages, wait
        self.calls = []

    def log(self, values, step=None):
        self.calls.append(self.clock.now)
        if self.clock.now in self.outages:
            self.clock.now += self.wait
            raise ConnectionError("It is away.")

    def finish(self):
        self.calls.append("finish")


@pytest.mark.parametrize(
    ("outages", "wait", "calls"),
    [
        (range(600), 0, [0, 60, 180, 420]),
        (range(600), 50, [0, 550]),
        ([0, 60, 210], 0, [0, 60, 180, 190, 200, 210, *range(270, 600, 10), "finish"]),
    ],
    ids=["the pause doubles", "it is ten times the wait", "a success resets it"],
)
def test_a_tracker_that_fails_is_left_alone(accelerator, monkeypatch, outages, wait, calls):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(trackers, "time", SimpleNamespace(monotonic=lambda: clock.now))
    flaky = Flaky(clock, outages, wait)
    started = trackers.Trackers(accelerator, [flaky], Path(), "run", {}, {})
    while clock.now < 600:
        started.log({"step": 1})
        clock.now += 10
    started.close("finished")
    assert flaky.calls == calls


def read_wandb():
    """What each launch would send: its run, its validations and its exit code."""
    from wandb.proto.wandb_internal_pb2 import Record

    launches = []
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        facts = {"losses": {}}
        for record in map(Record.FromString, records_in(file.read_bytes())):
            if record.HasField("run"):
                facts["run"] = record.run.project, record.run.display_name, record.run.run_id
            elif record.HasField("exit"):
                facts["exit"] = record.exit.exit_code
            elif record.HasField("history"):
                row = {i.key or ".".join(i.nested_key): i.value_json for i in record.history.item}
                if "val/loss" in row:
                    facts["losses"][int(row["step"])] = float(row["val/loss"])
        launches.append(facts)
    return launches


def records_in(content, header=7, block=32768):
    """W&B's files are LevelDB logs: pieces with a length and a kind, in blocks."""
    place, record = header, b""
    while place + header <= len(content):
        if block - place % block < header:
            place += block - place % block
            continue
        length = int.from_bytes(content[place + 4 : place + 6], "little")
        record += content[place + header : place + header + length]
        if content[place + 6] in (1, 4):  # A whole record, or its last piece.
            yield record
            record = b""
        place += header + length


def test_wandb_has_one_project_and_one_run_across_stops():
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    offline |= {f"WANDB_{kind}_DIR": Path.cwd() for kind in ("CONFIG", "CACHE", "DATA")}
    offline["WANDB_X_DISABLE_STATS"] = offline["WANDB_X_DISABLE_MACHINE_INFO"] = "true"
    for folder, fault in [("a", "SIGTERM train 17"), ("a", "raise train 12"), ("a", "- - 0")]:
        train_forked(folder, "--log.trackers wandb", fault=fault, **offline)
    train_forked("b", "--log.trackers wandb --train.epochs 1", **offline)
    *ours, other = read_wandb()
    ids = [summary(folder)["trackers"]["wandb"] for folder in "ab"]
    assert [launch["run"] for launch in ours] == [(Path.cwd().name, "a", ids[0])] * 3
    assert other["run"] == (Path.cwd().name, "b", ids[1]) and ids[0] != ids[1]
    assert [launch["exit"] for launch in ours] == [1, 1, 0]
    losses = {step: loss for launch in ours for step, loss in launch["losses"].items()}
    assert losses == column("a", "val/loss")


def test_tensorboard_reads_launches_in_order_whatever_their_clocks_say(monkeypatch):
    for step, clock in enumerate([2e9, 2e9, 1.9e9], 1):
        monkeypatch.setattr("time.time", lambda clock=clock: clock)
        tl.Logger("run", from_step=step).log({"step": step, "loss": step})
    board = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in board.Scalars("loss")] == [1, 2, 3]
