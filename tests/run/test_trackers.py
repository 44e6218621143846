"""The real MLflow on a local store, and the real W&B offline."""

from pathlib import Path

import pytest

from tests.support import column, fork, history, summary, train_forked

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


def read_wandb():
    """What each launch would send: its run, its validations and its exit code."""
    from wandb.proto.wandb_internal_pb2 import Record

    launches = []
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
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
