"""The functions of `accelerate.tracking`. These pass with the clients and without."""

from importlib.util import find_spec

import pytest
from test_trackers import Notebook, started

from paceline.compat import tracking
from paceline.tracking.trackers import catalog


def test_filter_trackers_keeps_what_is_installed_once():
    expected = [tracking.LoggerType.SWANLAB] if find_spec("swanlab") else []
    assert tracking.filter_trackers(["swanlab", tracking.LoggerType.SWANLAB, own := Notebook()]) == [*expected, own]
    assert tracking.filter_trackers("all", "out") == tracking.get_available_trackers()
    assert tracking.filter_trackers(None) == []
    with pytest.raises(ValueError, match="no tracker named 'nothing'"):
        tracking.filter_trackers(["nothing"])


@pytest.mark.parametrize("needs_folder", [True, False])
def test_a_registered_class_is_made_from_its_name(tmp_path, monkeypatch, needs_folder):
    monkeypatch.setitem(catalog.CLASSES, "notebook", None)  # so that it is removed afterwards
    monkeypatch.setattr(Notebook, "requires_logging_directory", needs_folder)
    tracking.register_tracker_class(Notebook)
    (made,) = started("notebook", tmp_path, init_kwargs={"notebook": {"pages": 2}}).running
    assert made.arguments == (("run", str(tmp_path)) if needs_folder else ("run",), {"pages": 2})


def test_an_incomplete_class_is_refused():
    class Nameless(tracking.GeneralTracker):
        requires_logging_directory = False

    with pytest.raises(NotImplementedError, match="must define name, tracker"):
        Nameless()
    for unfit in (Nameless, int):
        with pytest.raises(ValueError, match=unfit.__name__):
            tracking.register_tracker_class(unfit)
