"""The examples, run as a user runs them."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import finish, launch, launching

pytestmark = pytest.mark.integration
EXAMPLES = Path(__file__).parent.parent / "examples"


def test_demo_reaches_one_accuracy_on_any_number_of_processes():
    outputs = [launch("-n", processes, EXAMPLES / "digits.py", check=True).stdout for processes in (1, 3)]
    (accuracy,) = {re.search(r"Accuracy: ([\d.]+)%", output)[1] for output in outputs}
    assert float(accuracy) > 97


def test_sharded_finetuning_has_the_losses_of_one_process_in_a_quarter_of_its_bytes():
    outputs = [launch("-n", n, EXAMPLES / "finetune_sharded.py", "--samples", 10, check=True).stdout for n in (1, 4)]
    one, four = ([float(each) for each in re.findall(r"(?:loss|holds) ([\d.]+)", output)] for output in outputs)
    assert len(one) == 3 and four[:2] == pytest.approx(one[:2], abs=2e-4) and four[2] <= 0.3 * one[2]


def test_generation_gives_the_same_answers_in_order_on_any_number_of_processes():
    one, three = (launch("-n", n, EXAMPLES / "generate_in_parallel.py", check=True).stdout for n in (1, 3))
    assert [line[:26] for line in one.splitlines()] == [line[:26] for line in three.splitlines()]
    assert len(one.splitlines()) == 5 and "Paris" in one.splitlines()[0]


def test_generation_within_a_budget():
    output = launch(EXAMPLES / "generate_within_budget.py", check=True).stdout
    size, gained = map(int, re.findall(r"(\d+) MB", output))
    assert "'disk'" in output and gained < 400 < size


def test_finetuning_on_a_file_saved_on_windows(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_text(topics["assignment"], encoding="utf-8-sig", newline="\r\n")
    arguments = [text, "--samples", 33, "--output", tmp_path / "model"]
    job = launch("-n", 2, EXAMPLES / "finetune_gpt2.py", *arguments, check=True)
    before, after = map(float, re.findall(r"Perplexity \w+: ([\d.]+)", job.stdout))
    assert after < before
    assert (tmp_path / "model" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "layout", "flags"),
    [
        ("gan", [], ["--epochs", 4, "--log-every", 5]),
        ("embedder", [], ["--epochs", 3, "--log-every", 5, "--workers", 0]),
        ("seq2seq", ["--shard", "all"], ["--epochs", 2, "--log-every", 2, "--train-size", 400, "--val-size", 65]),
    ],
)
def test_interrupted_and_resumed_it_exports_the_same_model(tmp_path, name, layout, flags):
    command = ["-n", 2, *layout, EXAMPLES / f"{name}.py", *flags, "--resume", "--out"]
    expected = launch(*command, tmp_path / "whole", check=True).stdout
    with launching(*command, tmp_path / "cut") as job:
        begun = job.stdout.readline() + job.stdout.readline()
        job.terminate()
        status, output, errors = finish(job)
    before, _, saved = (begun + output).partition("stopped, and saved in ")
    assert status == 0 and saved, errors
    assert before + launch(*command, tmp_path / "cut", check=True).stdout == expected
    exports = [tmp_path / run / "model" for run in ("whole", "cut")]
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in exports), rtol=0, atol=0)
    if name == "seq2seq":
        _, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(exports[1], output_loading_info=True)
        assert not any(report.values())
