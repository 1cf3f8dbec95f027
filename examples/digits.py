"""Train a small network on scikit-learn's handwritten digits. Nothing is downloaded.

    paceline launch -n 2 examples/digits.py

The accuracy is the same on any number of processes. The four numbered lines are all that Paceline adds.
"""

import torch
import torch.nn.functional as F
from rich.progress import track
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from paceline import Accelerator  # 1

EPOCHS = 12


def main():
    torch.manual_seed(0)
    accelerator = Accelerator()  # 2

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    train_set, test_set = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
    train_loader = DataLoader(train_set, batch_size=64, shuffle=True)
    test_loader = DataLoader(test_set, batch_size=100)

    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 64),
        nn.GELU(),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    model, optimizer, train_loader, test_loader = accelerator.prepare(model, optimizer, train_loader, test_loader)  # 3

    for _ in track(range(EPOCHS), "Training", disable=not accelerator.is_main_process):
        for x, y in train_loader:
            loss = F.cross_entropy(model(x), y)
            accelerator.backward(loss)  # 4
            optimizer.step()
            optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        correct = torch.cat([model(x).argmax(1) == y for x, y in test_loader])
    correct = accelerator.gather_for_metrics(correct)
    accelerator.print(f"Accuracy: {correct.float().mean():.2%} ({correct.sum()} of {len(correct)})")


if __name__ == "__main__":
    main()
