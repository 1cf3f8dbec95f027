"""Where a setting's value comes from, and what a bad one says."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import PacelineError
from paceline.config import environment, placement, settings


def test_arguments_beat_flags_beat_the_environment_beats_the_file(monkeypatch):
    for name in ("GRADIENT_ACCUMULATION_STEPS", "TIMEOUT"):
        monkeypatch.setenv(f"PACELINE_{name}", "2")
    monkeypatch.setenv("PACELINE_MIXED_PRECISION", " BF16\r")
    file = {"mixed_precision": ("fp16", "The file"), "keep_checkpoints": (4, "The file")}
    flags = {"gradient_accumulation_steps": ("3", "The flag"), "timeout": (3, "The flag")}
    with environment.patched(environment.hand_down(file, flags)):
        config = settings.resolve({"timeout": timedelta(minutes=1)})
    assert (config.keep_checkpoints, config.sources["keep_checkpoints"]) == (4, "The file")
    assert (config.mixed_precision, config.gradient_accumulation_steps, config.timeout) == ("bf16", 3, 60)
    assert "PACELINE_MIXED_PRECISION" in config.sources["mixed_precision"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mixed_precision", "fp4"),
        ("gradient_accumulation_steps", 0),
        ("gradient_accumulation_steps", 1.5),
        ("gradient_accumulation_steps", True),
        ("timeout", float("nan")),
        pytest.param("timeout", 10**400, id="huge"),
        ("tune", "maybe"),
    ],
)
def test_bad_value_is_named(name, value):
    with pytest.raises(PacelineError, match=f"The argument {name} is {value!r}, but must be"):
        settings.resolve({name: value})


@given(st.sampled_from(list(settings.SETTINGS)), st.text() | st.floats() | st.integers() | st.lists(st.none()))
def test_any_value_gives_a_setting_or_a_paceline_error(name, value):
    try:
        config = settings.resolve({name: value})
    except PacelineError as error:
        assert name in str(error)
    else:
        assert getattr(config, name) is not None and isinstance(
            getattr(config, name), tuple if name in ("blocks", "split_points") else settings.SETTINGS[name].type
        )


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"WORLD_SIZE": "2"}, "RANK, MASTER_ADDR, MASTER_PORT is not set"),
        ({"WORLD_SIZE": "two"}, "whole number"),
        ({"WORLD_SIZE": "2", "RANK": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, "RANK is 2"),
    ],
)
def test_broken_launcher_variables(variables, phrase):
    with environment.patched(variables), pytest.raises(PacelineError, match=phrase):
        placement.read_placement()
