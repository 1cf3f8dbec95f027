"""The same scripts on the real Accelerate and on the drop-in."""

import json
from functools import cache

import pytest
from environments import HERE, assert_agree, call, program, results

pytestmark = pytest.mark.integration
SCENARIOS = """map_style_batches streamed_batches shuffles samplers_on_their_own training manual_accumulation bf16
collectives files resume device_maps offloading own_hooks utilities""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    @cache
    def on(processes):
        folder = tmp_path_factory.mktemp("scripts")
        theirs, ours = (results(each, "scripts.py", processes, folder / each) for each in ("accelerate", "dropin"))
        return ours, theirs, folder

    return on


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("prefix", SCENARIOS)
def test_script_gives_what_it_gives_on_accelerate(both, prefix, processes):
    ours, theirs, _ = both(processes)
    names = [name for name in theirs if name.startswith(prefix) and name != "resume_from_the_other"]
    assert names
    assert_agree({name: ours[name] for name in names}, {name: theirs[name] for name in names})


@pytest.mark.parametrize("processes", [1, 2])
def test_each_resumes_the_others_checkpoint(both, processes):
    ours, theirs, folder = both(processes)
    assert_agree(ours["resume_from_the_other"], theirs["resume"])
    if processes == 2:
        back = results("accelerate", "scripts.py", processes, folder / "accelerate", "resume_from_the_other")
        assert_agree(back["resume_from_the_other"], theirs["resume"])


def test_names_and_signatures_are_accelerates_but_for_those_listed(tmp_path):
    theirs = call(program("accelerate"), HERE / "surface.py").stdout.splitlines()[-1]
    (tmp_path / "names.json").write_text(theirs)
    ours = json.loads(call(program("dropin"), HERE / "surface.py", tmp_path / "names.json").stdout)
    differing = {name: ours[name] for name, described in json.loads(theirs).items() if ours[name] != described}
    classes = {name for name in differing if name.endswith(":")}
    found = {
        name: how for name, how in differing.items() if name in classes or name.rpartition(":")[0] + ":" not in classes
    }
    listed = json.loads((HERE / "exceptions.json").read_text())
    assert len(ours) > 1000
    assert found == {name: how for how, names in listed.items() for name in names}
    manual = (HERE.parents[1] / "docs" / "migrating.md").read_text()
    assert [name for name in listed["lacking"] if f"`{name.split(':')[1]}`" not in manual] == []
