"""Reading runs back: with the client's own reader where it has one, and else from the files that it would upload."""

import csv
import json
import os
import zipfile
from collections import defaultdict
from pathlib import Path

import yaml


def read(name):
    """By run id: its `config`, and for each logged name the pairs of step and value, oldest first."""
    runs = defaultdict(lambda: defaultdict(list, config={}))
    globals()[f"read_{name}"](runs)
    return runs


def oldest_first(pattern):
    return sorted(Path().glob(pattern), key=os.path.getmtime)


def read_tensorboard(runs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, events = runs["digits"], EventAccumulator("out/digits").Reload()
    for tag in events.Tags()["scalars"]:
        run[tag] = [(each.step, each.value) for each in events.Scalars(tag)]
    for tag in events.Tags()["images"]:
        run[tag] = [(each.step, each.width) for each in events.Images(tag)]
    for tag in events.Tags()["tensors"]:
        texts = events.Tensors(tag)
        run[tag.partition("/")[0]] = [(each.step, each.tensor_proto.string_val[0].decode()) for each in texts]
    for folder in Path("out/digits").glob("pair_*"):
        run[folder.name] = [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars("pair")]
    for path in oldest_first("out/digits/*/hparams.yml"):
        run["config"] |= yaml.safe_load(path.read_text())


def read_wandb(runs):
    from swanlab.converter.wb.wbdatastore import WBDataStoreReader  # wandb's own reader is not in Python
    from wandb.proto.wandb_internal_pb2 import Record

    for path in oldest_first("wandb/offline-run-*/run-*.wandb"):
        with WBDataStoreReader() as reader:
            reader.open(path)
            records = list(map(Record.FromString, iter(reader.scan, None)))
        (opening,) = (each.run for each in records if each.HasField("run"))
        assert opening.project == "digits"
        run = runs[opening.run_id]
        for record in records:
            run["config"] |= {item.key: json.loads(item.value_json) for item in record.config.update}
            for item in record.history.item:
                run[item.key or item.nested_key[0]].append((record.history.step.num, json.loads(item.value_json)))


def read_mlflow(runs):
    import mlflow

    client = mlflow.MlflowClient()
    for found in client.search_runs([client.get_experiment_by_name("digits").experiment_id]):
        run = runs[run_id := found.info.run_id]
        run["config"], run["tags"], run["status"] = found.data.params, found.data.tags, found.info.status
        run["artifacts"] = sorted(each.path for each in client.list_artifacts(run_id))
        for name in found.data.metrics:
            history = sorted(client.get_metric_history(run_id, name), key=lambda each: each.timestamp)
            run[name] = [(each.step, each.value) for each in history]


def read_trackio(runs):
    from trackio.sqlite_storage import SQLiteStorage

    for found in SQLiteStorage.get_run_records("digits"):
        run = runs[found["id"]]
        run["config"], run["name"] = SQLiteStorage.get_run_config("digits", run_id=found["id"]), found["name"]
        for row in SQLiteStorage.get_logs("digits", run_id=found["id"]):
            for name, value in row.items():
                run[name].append((row["step"], value))


def read_comet_ml(runs):
    for path in oldest_first(".cometml-runs/*.zip"):
        with zipfile.ZipFile(path) as archive:
            experiment = json.loads(archive.read("experiment.json"))
            messages = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
        assert experiment["project_name"] == "digits"
        run = runs[experiment["offline_id"]]
        for message in messages:
            if metric := message.get("metric"):
                run[metric["metricName"]].append((metric["step"], metric["metricValue"]))
            if parameter := message.get("param") or message.get("params"):
                run["config"][parameter["paramName"]] = parameter["paramValue"]
            if "key" in message:
                run[message["key"]].append((0, message["value"]))


def read_aim(runs):
    import aim
    from aim.sdk.index_manager import RepoIndexManager

    repo = aim.Repo("out")
    for run_hash in repo.list_all_runs():
        RepoIndexManager.get_index_manager(repo).index(run_hash)  # which `aim up` does
    for run_hash in repo.list_all_runs():
        found, run = aim.Run(run_hash, repo=repo, read_only=True), runs[run_hash]
        assert found.name == "digits"
        run["config"] = found["hparams"]
        for metric in found.metrics():
            run[metric.name] = sorted((step, value) for step, (value, _, _) in metric.data.items())
        if texts := found.get_text_sequence("note", aim.storage.context.Context({})):
            run["note"] = [(step, text.data) for step, text in texts.values.items()]
        if images := found.get_image_sequence("sample", aim.storage.context.Context({})):
            run["sample"] = [(step, image.width) for step, image in images.values.items()]


def read_clearml(runs):
    for path in oldest_first("home/.clearml/cache/offline/*/task.json"):
        task = json.loads(path.read_text())
        assert task["name"] == "digits"
        run = runs[task["id"]]
        run["config"] = dict(line.split(" = ") for line in task["configuration"]["General"]["value"].splitlines())
        for line in path.with_name("metrics.jsonl").read_text().splitlines():
            for event in json.loads(line):
                run[event["metric"]].append((event["iter"], event.get("value", event["type"])))


def read_dvclive(runs):
    run = runs["dvclive"]
    run["config"] = yaml.safe_load(Path("dvclive/params.yaml").read_text())
    run["summary"] = json.loads(Path("dvclive/metrics.json").read_text())
    for path in Path("dvclive/plots/metrics").glob("*.tsv"):
        _, *rows = csv.reader(path.read_text().splitlines(), delimiter="\t")
        run[path.stem] = [(int(step), value if value.isalpha() else float(value)) for step, value in rows]


def read_swanlab(runs):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    for path in oldest_first("swanlog/run-*/*.swanlab"):
        (reader := DataStoreReader()).open(path)
        records = list(map(Record.FromString, reader))
        (opening,) = (each.start for each in records if each.HasField("start"))
        assert opening.project == "digits"
        run = runs[opening.id]
        config = yaml.safe_load((path.parent / "files/config.yaml").read_text())
        run["config"] |= {name: entry["value"] for name, entry in config.items()}
        for record in records:
            if record.HasField("scalar"):
                run[record.scalar.key].append((record.scalar.step, record.scalar.value.number))
            if record.HasField("media"):
                run[record.media.key].append((record.media.step, "media"))
