"""`notebook_launcher` in a real Jupyter kernel."""

import os
import textwrap

import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from support import is_gone, wait_until

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "helper.py").write_text("FACTOR = 3")
    variables = {"PACELINE_CPU": "1", "PACELINE_QUIET": "1", "PACELINE_CONFIG_FILE": os.devnull}
    manager, client = start_new_kernel(cwd=folder, env=os.environ | variables | {"IPYTHONDIR": str(folder)})
    try:
        run(client, "import os, time, torch\nfrom paceline import Accelerator, notebook_launcher")
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run(client, cell, on_output=lambda: None):
    """What the cell printed, and its error."""
    printed = []

    def collect(message):
        if message["msg_type"] == "stream":
            printed.append(message["content"]["text"])
            on_output()

    reply = client.execute_interactive(textwrap.dedent(cell), output_hook=collect, timeout=100)["content"]
    return "".join(printed), reply.get("ename") and f"{reply['ename']}: {reply['evalue']}"


def test_trains_as_the_notebook_itself_does_after_that_has_used_torch(kernel):
    _, client = kernel
    definitions = """
        import helper, multiprocessing

        multiprocessing.set_start_method("fork")  # or workers could not find a cell's classes

        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) * helper.FACTOR

        data = torch.utils.data.TensorDataset(torch.randn(50, 400).double(), torch.randn(50, 300).double())

        def train(rate):
            accelerator = Accelerator()
            model = Net(400, 300).double()
            loader = torch.utils.data.DataLoader(data, 12, num_workers=1)
            model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), rate), loader)
            for x, y in loader:
                accelerator.backward((model(x) - y).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            accelerator.print("trained on", accelerator.num_processes, "é")
            return model
    """
    assert run(client, definitions) == ("", None)
    assert run(client, "torch.manual_seed(1); expected = train(0.1)") == ("trained on 1 é\n", None)
    for count in (2, 3):
        cell = f"""
            torch.manual_seed(1)
            model = notebook_launcher(train, (0.1,), num_processes={count})
            assert type(model) is Net
            torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-12, atol=1e-12)
        """
        assert run(client, cell) == (f"trained on {count} é\n", None)


def test_a_cells_classes_and_torchs_switches_hold_in_the_processes(kernel):
    cell = """
        import dataclasses, pickle

        @dataclasses.dataclass
        class Options:
            rate: float

        torch.use_deterministic_algorithms(True)
        try:
            check = lambda: (pickle.loads(pickle.dumps(Options(2))), torch.are_deterministic_algorithms_enabled())
            assert notebook_launcher(check, rdzv_conf={"timeout": 5}) == (Options(2), True)
        finally:
            torch.use_deterministic_algorithms(False)
    """
    assert run(kernel[1], cell) == ("", None)


def test_failure_shows_the_cells_own_line(kernel):
    cell = """
        def train():
            assert Accelerator().reduce(1) + int(os.environ["RANK"]) == 2, "boom"

        notebook_launcher(train, num_processes=2)
    """
    _, error = run(kernel[1], cell)
    assert error.startswith("PacelineError: process 1 failed:") and error.endswith("AssertionError: boom")
    assert 'int(os.environ["RANK"]) == 2' in error


@pytest.mark.parametrize(
    ("cell", "phrase"),
    [
        ("notebook_launcher(None)", "needs a function"),
        ("notebook_launcher(print, max_restart=1)", "Did you mean max_restarts?"),
        ("notebook_launcher(print, num_processes=0)", "The argument num_processes is 0"),
        ("outside = Accelerator(); notebook_launcher(lambda: outside)", "the Accelerator among them, inside"),
    ],
)
def test_bad_call(kernel, cell, phrase):
    assert phrase in run(kernel[1], cell)[1]


def test_interrupt_ends_the_processes_and_the_kernel_goes_on(kernel):
    manager, client = kernel
    family = []

    def interrupt():
        if not family:
            family.extend(psutil.Process(manager.provisioner.pid).children(recursive=True))
            manager.interrupt_kernel()

    _, error = run(client, "notebook_launcher(lambda: (print('up'), time.sleep(600)), num_processes=2)", interrupt)
    assert error.startswith("KeyboardInterrupt") and len(family) >= 3
    wait_until(lambda: all(map(is_gone, family)), 0)
    cell = "print(notebook_launcher(lambda: Accelerator().mixed_precision, mixed_precision='bf16'))"
    assert run(client, cell) == ("bf16\n", None)
