"""Launch many short training jobs in a row, and count those that do not end with status 0."""

import argparse
import subprocess
import sys
from collections import Counter


def train():
    import torch

    from paceline import Accelerator

    accelerator = Accelerator(cpu=True, quiet=True)
    model = torch.nn.Linear(8, 1)
    loader = torch.utils.data.DataLoader(torch.randn(21, 8), 4)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for x in loader:
        accelerator.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=50)
    parser.add_argument("--transport", default="auto")
    options = parser.parse_args()
    launch = [sys.executable, "-m", "paceline", "launch", "-n", "2", "--transport", options.transport]
    statuses = Counter(subprocess.run([*launch, __file__, "train"]).returncode for _ in range(options.jobs))
    print(f"Jobs by exit status: {dict(statuses)}")
    sys.exit(set(statuses) != {0})


if __name__ == "__main__":
    train() if sys.argv[1:] == ["train"] else main()
