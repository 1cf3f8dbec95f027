"""What a report finds, and what it must not, in runs whose numbers are known."""

import pytest
from reported import BEGAN, MIB, found, logged, opening, summary_of, write_log, write_start

SAVING = {"checkpoint": 0.3, "saves": 1}
WAITING = {"waiting": 0.5}


def during(first, last, value, otherwise=0):
    return lambda at: value if first <= at <= last else otherwise


@pytest.mark.parametrize(
    ("processes", "expected", "words"),
    [
        ([{"data": 0.4}], [("loader", (0,))], "The process waits for data 40% of the time, 20 ms a batch."),
        ([{"data": 0.4}, {"data": 0.4}], [("loader", (0, 1))], "Every process waits for data 40%"),
        ([{"waiting": 0.4}, {"data": 0.4}], [("loader", (1,))], "Process 1 waits for data 40%"),
        ([{"data": 0.4, "steps": 0}], [("loader", (0,))], "num_workers, which is 0"),
        ([WAITING, {}, WAITING], [("straggler", (1,))], "Process 1 holds up the job, with 46.5 ms of compute a batch"),
        ([{}, WAITING], [("straggler", (0,))], "only the main process does"),
        ([{}, {}, WAITING], [("straggler", (0, 1))], "Process 2 waits 50%"),
        ([WAITING, {"file": {"host": "old"}}], [("straggler", (1,))], "the machine old"),
        ([WAITING | {"batches": 0}, {"batches": 0}], [("straggler", (1,))], "Process 0 waits 50%"),
        ([{"waiting": 0.7}, {"data": 0.3, "waiting": 0.4}, {}], [("loader", (1,)), ("straggler", (2,))], "Process 2"),
        ([SAVING, SAVING], [("checkpoints", ())], "30% of the time: one every 500 ms, with a pause of 150 ms."),
        ([SAVING, {"waiting": 0.3}], [("checkpoints", ())], "every 210 steps would cost 2%"),
        ([{"communication": 0.5}] * 2, [("communication", ())], "Communication takes 50%"),
        ([{}, {"memory": lambda at: (300 + 10 * at) * MIB}], [("memory", (1,))], "memory of process 1 grows"),
        ([{"device_memory": lambda at: at * 50 * MIB}], [("memory", (0,))], "GPU memory"),
    ],
)
def test_a_cause_gets_its_finding_and_no_other(tmp_path, processes, expected, words):
    write_start(tmp_path, *processes)
    assert found(tmp_path) == expected
    assert any(words in f"{each.fact} {each.advice}" for each in summary_of(tmp_path).findings)


HEALTHY = {
    "plain": [{}, {}],
    "slow set-up": [{"seconds": during(0, 0, 100, 0.5), "data": during(0, 0, 0.8)}, {"waiting": during(0, 0, 0.8)}],
    "cold cache": [{"data": during(0, 3, 0.85)}],
    "one stall": [{"seconds": during(20, 20, 30, 0.5), "data": during(20, 20, 0.85)}],
    "one pause of one": [{"seconds": during(20, 20, 30, 0.5), "waiting": during(20, 20, s)} for s in (0.85, 0)],
    "tiny steps": [{"data": 0.4, "communication": 0.35, "batches": 1000, "steps": 1000}] * 2,
    "all wait in turn": [WAITING, WAITING],
    "a last save": [
        {"seconds": during(39, 39, 30, 0.5), "checkpoint": during(39, 39, 0.8), "saves": during(39, 39, 3)}
    ],
    "cheap saves": [{"checkpoint": 0.03, "saves": 1}],
    "loading": [{"checkpoint": during(5, 30, 0.8), "loads": during(5, 30, 1)}],
    "memory that jumps": [{"memory": during(20, 40, 900 * MIB, 300 * MIB)}],
    "memory that levels off": [{"memory": lambda at: (300 + 30 * min(at, 20)) * MIB}],
    "memory that creeps": [{"memory": lambda at: (300 + at / 2) * MIB}],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_gets_no_finding(tmp_path, name):
    write_start(tmp_path, *HEALTHY[name])
    summary = summary_of(tmp_path)
    assert (summary.findings, summary.verdict) == ([], "Nothing stands out.")


@pytest.mark.parametrize("process", [{"count": 0}, {"count": 4}, {"steps": 0, "batches": 0}, {"seconds": 0.01}])
def test_a_short_run_is_not_judged(tmp_path, process):
    write_start(tmp_path, process | {"data": 0.8})
    summary = summary_of(tmp_path)
    assert summary.findings == [] and "too short to judge" in summary.verdict


def test_only_the_latest_start_is_judged(tmp_path):
    write_start(tmp_path, {"data": 0.8}, state="failed", error="KeyboardInterrupt")
    write_start(tmp_path, {}, start="002")
    assert found(tmp_path) == []
    assert "KeyboardInterrupt" in summary_of(tmp_path).starts_table()[2][-1]


def test_a_crash_is_blamed_on_its_cause(tmp_path):
    lost = {"file": {"state": "failed", "error": "PeerLostError: Process 1 has ended", "updated": BEGAN}}
    write_start(tmp_path / "error", lost, {"file": {"state": "failed", "error": "ValueError: bad"}})
    write_start(tmp_path / "killed", lost, {"file": {"state": "running"}})
    assert (
        summary_of(tmp_path / "error").findings[0].fact == "Process 1 failed after 400 steps and 20 s: ValueError: bad"
    )
    assert summary_of(tmp_path / "killed").findings[0].fact.startswith("Process 1 was killed")


def test_a_run_is_live_until_it_falls_silent(tmp_path):
    write_start(tmp_path, {}, {}, state="running")
    assert found(tmp_path, now=BEGAN + 30) == []
    assert summary_of(tmp_path, now=BEGAN + 30).facts()[0] == ("State", "running, as of 10 s ago")
    assert found(tmp_path, now=BEGAN + 600) == [("crash", (0, 1))]


@pytest.mark.parametrize(
    ("earlier", "later", "words"),
    [
        ("failed", {"file": {"restarts": 1}}, "restarted once. The latest cause: Process 0 failed"),
        ("failed", {"file": {"restarts": 3}}, "restarted 3 times"),
        ("running", {"loads": during(0, 0, 1)}, "restarted once. The latest cause: The job was killed"),
        ("ended", {"loads": during(0, 0, 1)}, None),
    ],
)
def test_restarts(tmp_path, earlier, later, words):
    write_start(tmp_path, {}, state=earlier)
    write_start(tmp_path, later, start="002")
    assert [words in each.fact for each in summary_of(tmp_path).findings] == ([True] if words else [])


@pytest.mark.parametrize(
    ("name", "values", "fact"),
    [
        ("loss", [2, 1, "NaN", "NaN"], "loss became NaN at step 2."),
        ("loss", [2, "Infinity", "NaN"], "loss became Infinity at step 1."),
        ("loss", ["NaN", "NaN"], "loss has never been a number."),
        ("loss", [2, "NaN", 1], "loss was NaN at 1 step, first at 1, and recovered."),
        ("grad_norm", [1, "NaN", "NaN", "NaN"], "grad_norm became NaN at step 1."),
        ("grad_norm", ["NaN", 1, "NaN", "Infinity", 1, "NaN"], None),
        ("precision", ["NaN", 0.5], None),
        ("best", ["Infinity", "Infinity"], None),
    ],
)
def test_values_that_are_not_numbers(tmp_path, name, values, fact):
    write_log(tmp_path, opening(), *logged(name, values))
    assert [each.fact for each in summary_of(tmp_path).findings] == ([fact] if fact else [])


def test_a_nan_that_a_resume_or_a_new_run_has_left_behind_is_no_finding(tmp_path):
    broken = [opening(), *logged("loss", [3, 2, "NaN", "NaN"])]
    write_log(tmp_path, *broken, opening(resumed_from=1))
    assert found(tmp_path) == [("nan", ())]
    write_log(tmp_path, *broken, opening(resumed_from=1), *logged("loss", [1], first=2))
    assert found(tmp_path) == []
    assert summary_of(tmp_path).runs[0].curve("loss").values.tolist() == [3, 2, 1]
    write_log(tmp_path, *broken, opening("b", at=BEGAN + 1), *logged("loss", [1], at=BEGAN + 1))
    assert found(tmp_path) == []
