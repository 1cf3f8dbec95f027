"""Each tracker with its real client. These need the environment that tests/trackers/requirements.txt describes."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from offline import play

from paceline.tracking.trackers import Trackers, catalog

if not set(catalog.installed_clients()) - {"tensorboard"}:
    pytest.skip("needs the trackers' clients", allow_module_level=True)

NAMES = ["mlflow", "comet_ml", "tensorboard", "wandb", "trackio", "aim", "clearml", "dvclive", "swanlab"]
OTHERS = [("direct", "mlflow"), ("direct", "wandb"), ("killed", "aim"), ("url", "tensorboard")]
OTHERS += [("crash", "mlflow"), ("early", "dvclive"), ("writer", "tensorboard")]
LACKING = {"aim"} if sys.version_info >= (3, 13) else set()  # it has no builds for these
UNBROKEN = [[step, step] for step in range(7)]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Two scenarios run at a time, since the clients spend much of theirs waiting."""
    pool, results = ThreadPoolExecutor(2), {}
    for key in [("resume", name) for name in NAMES] + OTHERS:
        if key[1] not in LACKING:
            results[key] = pool.submit(play, *key, tmp_path_factory.mktemp("-".join(key)))
    yield lambda *key: pytest.skip("needs an older Python") if key[1] in LACKING else results[key].result()
    pool.shutdown(cancel_futures=True)


def the_run(played, name, scenario="resume"):
    runs, printed = played(scenario, name)
    assert "tracker failed" not in printed, printed
    assert len(runs) == 1, "a resume left a second run"
    return next(iter(runs.values()))


def test_all_means_every_client(tmp_path):
    assert sorted(Trackers("all", str(tmp_path), is_main=False).names) == sorted(set(NAMES) - LACKING)


@pytest.mark.parametrize("name", NAMES)
def test_a_run_resumed_in_both_orders_is_one_run(played, name):
    losses = the_run(played, name)["loss"]
    if name in ("tensorboard", "aim", "dvclive"):
        assert losses == UNBROKEN
    else:  # these cannot forget the steps after the checkpoint
        assert losses == [*UNBROKEN[:3], [3, 103], [4, 104], *UNBROKEN[3:]]


@pytest.mark.parametrize("name", NAMES)
def test_values_are_written_at_exit_without_finish(played, name):
    assert the_run(played, name)["late"] == [[2, 7]]


@pytest.mark.parametrize("name", NAMES)
def test_the_config_is_stored(played, name):
    run = the_run(played, name)
    assert (str(run["config"]["lr"]), str(run["config"]["layers"])) == ("0.5", "[2, 3]")
    changed = run["tags"]["resumed.resumed"] if name == "mlflow" else run["config"]["resumed"]
    assert str(changed).lower() == "true"


@pytest.mark.parametrize("name", NAMES)
def test_text_is_stored_or_said_to_be_left_out(played, name):
    if name in ("mlflow", "clearml"):
        assert f"The {name} tracker leaves out 'note'" in played("resume", name)[1]
    else:
        assert the_run(played, name)["note"] == [[0, "media" if name == "swanlab" else "hello"]]


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "aim", "clearml", "swanlab"])
def test_images(played, name):
    assert {step for step, _ in the_run(played, name)["sample"]} == {7}


@pytest.mark.parametrize(("name", "kind"), [("wandb", "table-file"), ("clearml", "plot")])
def test_tables(played, name, kind):
    assert [7, kind] in the_run(played, name)["table"]


def test_mlflow_has_its_artifacts_and_has_ended(played):
    run = the_run(played, "mlflow")
    assert (run["artifacts"], run["status"]) == (["folder", "sample.svg", "table"], "FINISHED")


def test_tensorboard_has_a_writer_and_draws_a_dict_in_one_chart(played):
    run = the_run(played, "tensorboard")
    assert (run["direct"], run["pair_x"], run["pair_y"]) == ([[7, 1]], [[7, 1]], [[7, 2]])


def test_dvclive_has_its_summary(played):
    assert the_run(played, "dvclive")["summary"].items() >= {"loss": 6, "note": "hello", "late": 7, "step": 6}.items()


@pytest.mark.parametrize("name", NAMES)
def test_odd_names_cost_no_values(played, name):
    run = the_run(played, name)
    assert (run["recall_5" if name == "mlflow" else "recall@5"], run["5"], run["after"]) == (
        [[2, 1]],
        [[2, 1]],
        [[2, 8]],
    )


def test_clearml_does_not_show_nan_as_zero(played):
    assert "broken" not in the_run(played, "clearml")
    assert "leaves out 'broken' where it is nan" in played("resume", "clearml")[1]


def test_swanlab_has_a_nested_text(played):
    assert the_run(played, "swanlab")["texts/first"] == [[1, "media"]]


def test_trackio_gets_a_name_that_no_other_job_has(played):
    assert re.fullmatch("digits-[0-9a-f]{8}", the_run(played, "trackio")["name"])


def test_an_mlflow_run_that_the_script_names_keeps_its_steps_and_fails_with_it(played):
    run = the_run(played, "mlflow", "crash")
    assert (run["loss"], run["status"]) == (UNBROKEN[:4], "FAILED")
    assert "the draws were kept: True" in played("crash", "mlflow")[1]


def test_dvclive_keeps_its_history_through_a_log_before_the_load_and_a_torn_summary(played):
    assert the_run(played, "dvclive", "early")["loss"] == UNBROKEN[:4]


def test_a_resume_keeps_what_the_script_gave_to_tensorboards_writer(played):
    assert the_run(played, "tensorboard", "writer")["loss"] == [*UNBROKEN[:4], [4, 100]]


def test_a_script_may_call_mlflow_itself_and_leaves_no_empty_run(played):
    assert the_run(played, "mlflow", "direct")["loss"] == UNBROKEN[:2]


def test_a_script_may_call_wandb_itself(played):
    runs, _ = played("direct", "wandb")
    assert [run["loss"] for run in runs.values() if "loss" in run] == [UNBROKEN[:2]]


def test_a_killed_run_continues_and_one_that_is_gone_is_replaced(played):
    runs, printed = played("killed", "aim")
    assert sorted(run["loss"] for run in runs.values()) == [UNBROKEN[:6], UNBROKEN[3:6]]
    assert printed.count("cannot continue run") == 1


def test_tensorboard_writes_to_a_url(played):
    run = the_run(played, "tensorboard", "url")
    assert (run["loss"], run["config"]) == ([[1, 1], [2, 2]], {"lr": 0.5})


def test_a_misspelt_option_is_an_error_at_the_start(played):
    assert "no option 'flush_sec'. Did you mean flush_secs?" in played("url", "tensorboard")[1]
