"""`paceline report`: its input, its output, and what it refuses."""

import json
import os
import re
import subprocess
import sys

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reported import logged, opening, summary_of, write_hostile_run, write_log, write_start

from paceline.cli.main import main
from paceline.report import thinning
from paceline.report.logs import Curve


@pytest.fixture
def report(capsys):
    def run(*arguments, status=0):
        code, (out, err) = main(["report", *map(str, arguments)]), capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run


@pytest.fixture
def folder(tmp_path):
    write_start(tmp_path, {"waiting": 0.4}, {"data": 0.4})
    write_log(tmp_path, opening(config={"lr": 0.125}), *logged("loss", [3, 2, 1.5]))
    return tmp_path


def figures(page):
    return [json.loads(each) for each in re.findall(r'<script type="application/json">(.*?)</script>', page)]


def test_the_command_leads_with_findings_and_does_without_torch(folder):
    script = "import sys; from paceline.cli.main import main; sys.exit(main(['report']) or 'torch' in sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True, timeout=60)
    assert said.startswith("digits\n\n! Process 1 waits for data 40% of the time")
    assert re.search(r"\n1 +40% +50% +3% +2% +5% +0% +300.0 MiB\n", said) and re.search(r"\nloss +1.5 +2 +3\n", said)
    page = (folder / "report.html").read_text()
    assert figures(page)[-1]["data"][0]["y"] == [3, 2, 1.5] and "<dd>0.125</dd>" in page


def test_timing_or_logs_alone_will_do(tmp_path, report):
    write_start(tmp_path / "timed", {"data": 0.4})
    write_start(tmp_path / "just_begun", {"count": 0})
    write_log(tmp_path / "logged", *logged("loss", [1, "NaN"]))
    write_log(tmp_path / "just_opened", opening())
    assert "waits for data" in report(tmp_path / "timed")
    assert "too short to judge" in report(tmp_path / "just_begun")
    assert "loss became NaN" in report(tmp_path / "logged")
    assert "has no timing" in report(tmp_path / "just_opened")


def test_a_run_at_a_url(folder, report):
    url, system = f"memory://{folder.name}/run[1]", fsspec.filesystem("memory")
    for file in folder.rglob("*.json*"):
        system.pipe_file(f"{url}/{file.relative_to(folder)}", file.read_bytes())
    assert report(url).splitlines()[:-1] == report(folder).splitlines()[:-1]
    assert figures(system.cat_file(f"{url}/report.html").decode()) == figures((folder / "report.html").read_text())


def test_the_page_can_go_elsewhere(folder, report, monkeypatch):
    monkeypatch.chdir(folder)
    for output, file in (("a.html", "a.html"), ("new/b.html", "new/b.html"), ("new/", "new/report.html")):
        assert report(folder, "--output", output).endswith(f"Wrote {folder / file}\n")
        assert figures((folder / file).read_text())
    assert not (folder / "report.html").exists()
    assert "Choose another file with --output" in report(folder, "-o", "a.html/c.html", status=2)
    assert "Did you mean --output?" in report(folder, "--outptu", status=2)


def test_files_saved_on_windows_read_alike(folder, report):
    clean = report(folder)
    for file in folder.rglob("*.json*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert report(folder) == clean


def test_damaged_and_foreign_logs_are_named_and_skipped(folder, report):
    with (folder / "logs/digits.jsonl").open("ab") as file:
        file.write(b'{"step": 3, "ti\n\x00\xff\n[1]\n{"step": "x", "values": {}}\n' + b"[" * 100_000 + b"\n")
        file.write(b'{"step": 4, "values": {"loss": 0.5, "done": true, "none": null}}\n{"step": 5, "val')
    (folder / "logs/other.jsonl").write_text('{"loss": 1}\n')
    (folder / "logs/folder.jsonl").mkdir()
    (folder / "logs/process_0.log").write_text("output")
    said = report(folder)
    assert re.search(r"\nloss +0.5 +4 +4\ndone +1 ", said) and "digits.jsonl has 5 damaged lines" in said
    assert "other.jsonl is left out" in said and "folder.jsonl is left out" in said and "process_0" not in said


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:100], "not JSON"),
        (lambda text: "[" * 100_000, "decoding a JSON array"),
        (lambda text: "[1]", "not a timing file"),
        (lambda text: text + " " * 2**24, "larger than 16.0 MiB"),
        (lambda text: text.replace('"saves"', '"other"'), "have no saves"),
        (lambda text: text.replace('"saves": [', '"saves": [1,'), "different lengths"),
        (lambda text: text.replace(" 0.5,", " NaN,"), "intervals"),
        (lambda text: text.replace('"began": 18', '"began": 99999'), "began"),
    ],
)
def test_damaged_timing_is_named_and_skipped(folder, report, damage, words):
    file = folder / "timing/001/0.json"
    file.write_text(damage(file.read_text()))
    for other in ("001/0.json.tmp", "001/notes.json", "README"):
        (folder / "timing" / other).write_text("{")
    assert "Process 1 waits for data" in report(folder)
    missing, damaged = summary_of(folder).notes
    assert "no timing of process 0" in missing and damaged.startswith("timing/001/0.json") and words in damaged


def test_what_is_refused(tmp_path, report):
    assert "is not a folder" in report(tmp_path / "absent", status=2)
    assert "Cannot use a nosuch:// folder" in report("nosuch://run", status=2)
    (tmp_path / "logs").mkdir()
    assert "has no timing/ and no logs/*.jsonl" in report(tmp_path, status=2)
    (tmp_path / "logs/a.jsonl").write_text('{"step": 1, "values": {"loss": 1}}\n', encoding="utf-16")
    assert "in UTF-8" in report(tmp_path, status=2)
    os.truncate(tmp_path / "logs/a.jsonl", 9 * 2**30)
    assert "logs of up to 8.0 GiB" in report(tmp_path, status=2)
    write_start(tmp_path, {}, format=2)
    assert "has timing format 2, and this Paceline reads format 1" in report(tmp_path, status=2)
    assert not (tmp_path / "report.html").exists()


def test_text_cannot_drive_the_terminal(tmp_path):
    write_hostile_run(tmp_path)
    command = [sys.executable, "-m", "paceline", "report", tmp_path]
    write_log(tmp_path, opening(at=2e9), *logged("pérdida", [1], at=2e9), name="accents")
    said = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, timeout=60).decode()
    assert said.replace("\n", "").isprintable() and r"p\xe9rdida" in said
    assert r"[bold red]{{7*7}}%{x}\x1b]0;title\x07\x1b[2J\r\x9b\u202e\udc80" in said


@given(st.lists(st.floats(width=32), min_size=1, max_size=200), st.integers(1, 20))
def test_thinning_keeps_the_ends_the_extremes_and_a_gap(values, buckets):
    curve = Curve(np.arange(len(values), dtype=float), np.array(values))
    steps, kept = thinning.extremes(curve, buckets)
    assert len(kept) <= 3 * buckets + 2 and (steps[0], steps[-1]) == (0, len(values) - 1)
    np.testing.assert_array_equal(kept, curve.values[steps.astype(int)])
    finite, all_finite = kept[np.isfinite(kept)], curve.values[np.isfinite(curve.values)]
    assert (finite.min(initial=0), finite.max(initial=0)) == (all_finite.min(initial=0), all_finite.max(initial=0))
    assert (len(finite) < len(kept)) == (len(all_finite) < len(values))


def test_a_long_curve_keeps_its_spikes(tmp_path, report):
    values = np.random.default_rng(0).normal(size=50_000)
    values[[7, 12_345, 31_000]] = 100, -50, 20
    write_log(tmp_path, *logged("loss", values.tolist()))
    report(tmp_path)
    outline, mean = figures((tmp_path / "report.html").read_text())[0]["data"]
    points = dict(zip(outline["x"], outline["y"], strict=True))
    assert len(points) <= 2002 and [points[at] for at in (7, 12_345, 31_000)] == [100, -50, 20]
    assert mean["y"] == pytest.approx(values.reshape(250, -1).mean(axis=1), rel=1e-5)


def test_the_page_is_bounded_however_many_names(tmp_path, report):
    rows = np.random.default_rng(0).normal(size=(1000, 210)).tolist()
    lines = ({"step": 10**9 + at, "values": dict(enumerate(row))} for at, row in enumerate(rows))
    write_log(tmp_path, *lines)
    assert "and 190 more" in report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert len(figures(page)) == 200 and "The first 200 of 210 logged names" in page and len(page.encode()) < 8e6
