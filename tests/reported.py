"""Folders as a run leaves them, written by hand so that each number is known."""

import json

from paceline.checkpoint.storage import folder_at
from paceline.report.summary import summarise

BEGAN = 1_800_000_000.0
MIB = 2**20
HOSTILE = (
    "</script><img src=x onerror=\"throw Error('ran')\"><a href='http://127.0.0.1:9/'>a</a><b>b</b>&lt;"
    "[bold red]{{7*7}}%{x}\x1b]0;title\x07\x1b[2J\r\x9b\u202e\udc80<!--"
)


def intervals(count=40, seconds=0.5, **columns):
    """A phase is given as its share of an interval. Each column is a number, or a function of the interval's number."""
    usual = {"steps": 10, "batches": 10, "saves": 0, "loads": 0, "memory": 300 * MIB, "device_memory": 0}
    shares = {"data": 0.02, "communication": 0.03, "waiting": 0.02, "optimizer": 0.05, "checkpoint": 0}
    given = usual | shares | columns | {"seconds": seconds}
    lists = {name: [each(at) if callable(each) else each for at in range(count)] for name, each in given.items()}
    lengths = lists.pop("seconds")
    lists["compute"] = [1 - sum(lists[phase][at] for phase in shares) for at in range(count)]
    for phase in (*shares, "compute"):
        lists[phase] = [share * length for share, length in zip(lists[phase], lengths, strict=True)]
    return lists | {"end": [sum(lengths[: at + 1]) for at in range(count)]}


def write_start(folder, *processes, start="001", began=BEGAN, **fields):
    """Each process is the arguments of `intervals`, with any fields of its own under "file"."""
    (folder / "timing" / start).mkdir(parents=True)
    for rank, process in enumerate(processes):
        columns = intervals(**{name: value for name, value in process.items() if name != "file"})
        content = {
            "format": 1,
            "process": rank,
            "processes": len(processes),
            "host": "here",
            "device": "cpu",
            "transport": "shm",
            "script": "train.py",
            "state": "ended",
            "error": None,
            "restarts": 0,
            "began": began,
            "updated": began + max(columns["end"], default=0),
            "loader_workers": 0,
            "settings": {"mixed_precision": "no"},
            "versions": {"paceline": "0.4.0"},
            "intervals": columns,
        }
        text = json.dumps(content | fields | process.get("file", {}), indent=1)
        (folder / "timing" / start / f"{rank}.json").write_text(text)


def opening(run="a", project="digits", at=BEGAN, config=None, **more):
    return {"time": at, "config": config, "project": project, "run": run} | more


def logged(name, values, first=0, at=BEGAN):
    return [{"step": step, "time": at, "values": {name: value}} for step, value in enumerate(values, first)]


def write_log(folder, *lines, name="digits"):
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    (folder / "logs" / f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def summary_of(folder, now=None):
    return summarise(folder_at(folder), now)


def found(folder, now=None):
    return [(each.kind, each.processes) for each in summary_of(folder, now).findings]


def write_hostile_run(folder):
    """With the text wherever a run can put any."""
    fields = {"host": HOSTILE, "script": HOSTILE, "device": HOSTILE, "settings": {HOSTILE: HOSTILE}}
    write_start(folder, {}, state="failed", error=HOSTILE, versions={HOSTILE: [HOSTILE]}, **fields)
    write_start(folder, {}, start="002", state="failed", error=HOSTILE, restarts=1, **fields)
    (folder / "timing" / "<i>\x1b[2J").mkdir()
    (folder / "timing" / "<i>\x1b[2J" / "0.json").write_text("{")
    name = HOSTILE.replace("\udc80", "")
    lines = [*logged(name, [3, 2, 1, "NaN"]), *logged("sample", [name])]
    write_log(
        folder, opening("a", "<b>bold</b>&lt;%{x}"), *lines, opening("b", HOSTILE, config={HOSTILE: HOSTILE}), *lines
    )
