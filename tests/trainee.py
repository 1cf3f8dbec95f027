"""A script for tests of whole jobs: it trains, resumes from `folder`, and leaves there what it came to."""

import json
import sys
import time
from pathlib import Path

import torch
from support import network, regression_data, squared_error

from paceline import Accelerator

EPOCHS = 3


def parts():
    model = network(torch.nn.BatchNorm1d(5))
    shuffling = torch.Generator().manual_seed(1)
    loader = torch.utils.data.DataLoader(regression_data(52), 10, shuffle=True, generator=shuffling)
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.5), loader


def assert_trained_as_one_process(folder):
    model, optimizer, loader = parts()
    for _ in range(EPOCHS):
        for batch in loader:
            squared_error(model, *batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(torch.load(folder / "weights.pt"), model.state_dict(), rtol=1e-11, atol=1e-11)
    return json.loads((folder / "result.json").read_text())


def train(folder, holds_with=None):
    """With `holds_with` processes, it marks time after an epoch, for a test to do something to the job."""
    accelerator = Accelerator(project_dir=folder, keep_checkpoints=2)
    model, optimizer, loader = accelerator.prepare(*parts())
    is_resumed = accelerator.load_state() is not None
    for epoch in range(loader.epoch, EPOCHS):
        for step, batch in enumerate(loader):
            accelerator.backward(squared_error(model, *batch))
            optimizer.step()
            optimizer.zero_grad()
            if (epoch, step) == (1, 0):
                accelerator.save_state()
            while (epoch, step) == (1, 2) and str(accelerator.num_processes) == holds_with:
                if accelerator.should_stop:
                    accelerator.save_state()
                    return
                (folder / "holding").touch()
                time.sleep(0.05)
    places = accelerator.gather([(accelerator.local_process_index, torch.get_num_threads())])
    if accelerator.is_main_process:
        torch.save(model.state_dict(), folder / "weights.pt")
        local_ranks, threads = zip(*places, strict=True)
        result = {"transport": accelerator.transport, "is_resumed": is_resumed, "local_ranks": local_ranks}
        (folder / "result.json").write_text(json.dumps(result | {"threads": threads}))


if __name__ == "__main__":
    train(Path(sys.argv[1]), *sys.argv[2:])
