"""SimCLR-style self-supervised embedder for 8x8 digits, scored by kNN on held-out images.

paceline launch -n 2 examples/embedder.py --resume
"""

import argparse
import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from paceline import Accelerator, set_seed


class Digits(Dataset):
    def __init__(self, images, labels, two_views=False):
        self.images = torch.tensor(images / 16, dtype=torch.float32).unsqueeze(1)
        self.labels, self.two_views = labels, two_views

    def __len__(self):
        return len(self.images)

    def augment(self, img):
        top, left = random.randint(0, 2), random.randint(0, 2)
        img = F.pad(img, (1, 1, 1, 1))[:, top : top + 8, left : left + 8] * random.uniform(0.7, 1.3)
        if random.random() < 0.5:  # cutout
            y, x = np.random.randint(0, 7, size=2)
            img[:, y : y + 2, x : x + 2] = 0
        return img + 0.1 * torch.randn_like(img)

    def __getitem__(self, i):
        if self.two_views:
            return self.augment(self.images[i]), self.augment(self.images[i])
        return self.images[i], int(self.labels[i])


class Embedder(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, stride=2, padding=1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(256, dim),
        )
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, 32))
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.2)))

    def forward(self, x):
        return F.normalize(self.head(self.encoder(x)), dim=-1)

    def embed(self, x):
        return F.normalize(self.encoder(x), dim=-1)


@dataclass
class Progress:
    """The script's own variables, which go into each checkpoint."""

    best_acc: float = 0.0
    loss_sum: float = 0.0
    acc_sum: float = 0.0


def train_one_epoch(accelerator, model, loader, optimizer, scheduler, state, epoch, args):
    model.train()
    for batches, (view1, view2) in enumerate(loader, loader.resumes_at + 1):
        # every image of the global batch is a negative, so each process needs all the embeddings
        z1, z2 = accelerator.gather(model(torch.cat([view1, view2])).chunk(2), grad=True)
        logits = model.logit_scale.exp() * z1 @ z2.T
        target = torch.arange(len(logits), device=accelerator.device)
        loss = (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2

        optimizer.zero_grad(set_to_none=True)
        accelerator.backward(loss)
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        scheduler.step()
        with torch.no_grad():
            model.logit_scale.clamp_(0, math.log(100))

        state.loss_sum += loss.item()  # already that of the global batch
        state.acc_sum += (logits.argmax(1) == target).float().mean().item()
        if batches % args.log_every == 0:
            accelerator.print(
                f"  [{epoch}][{batches}/{len(loader)}] loss {state.loss_sum / batches:.3f}  "
                f"pair acc {state.acc_sum / batches:.3f}  "
                f"temp {1 / model.logit_scale.exp().item():.3f}  grad {grad_norm:.2f}  "
                f"lr {scheduler.get_last_lr()[0]:.2e}"
            )
        if accelerator.should_stop:
            accelerator.print("stopped, and saved in", accelerator.save_state())
            sys.exit()
    state.loss_sum = state.acc_sum = 0.0


@torch.no_grad()
def knn_accuracy(accelerator, model, bank_loader, val_loader, k=5):
    model.eval()
    feats, labels = zip(*[accelerator.gather_for_metrics((model.embed(x), y)) for x, y in bank_loader], strict=True)
    feats, labels = torch.cat(feats), torch.cat(labels)
    correct = 0
    for x, y in val_loader:
        nearest = (model.embed(x) @ feats.T).topk(k).indices
        correct += accelerator.gather_for_metrics(labels[nearest].mode(dim=1).values == y).sum().item()
    return correct / len(val_loader.dataset)


def main(args):
    from sklearn.datasets import load_digits  # slow import; the workers don't need it

    set_seed(args.seed)
    accelerator = Accelerator(project_dir=args.out, keep_checkpoints=2)

    digits = load_digits()
    val_idx, train_idx = np.split(np.random.permutation(len(digits.images)), [397])
    x, y = digits.images, digits.target
    train_loader = DataLoader(
        Digits(x[train_idx], y[train_idx], two_views=True),
        args.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
    )
    # a small labelled bank, so that the score reflects the embedding rather than the labels
    bank_loader = DataLoader(Digits(x[train_idx[:200]], y[train_idx[:200]]), args.batch_size)
    val_loader = DataLoader(Digits(x[val_idx], y[val_idx]), args.batch_size)

    model = Embedder(args.dim)
    optimizer = torch.optim.AdamW(
        [
            {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.05},
            {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ],
        lr=args.lr,
    )
    total, warmup = args.epochs * len(train_loader), args.warmup_epochs * len(train_loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda s: (
            (s + 1) / warmup if s < warmup else 0.5 * (1 + math.cos(math.pi * (s - warmup) / max(1, total - warmup)))
        ),
    )

    model, optimizer, scheduler, train_loader, bank_loader, val_loader = accelerator.prepare(
        model, optimizer, scheduler, train_loader, bank_loader, val_loader
    )
    state = Progress()
    accelerator.register_for_checkpointing(state)
    # an evaluation after load_state would change the next shuffle, so a resumed run does without
    if not (args.resume and accelerator.load_state()):
        accelerator.print(f"starting kNN accuracy {knn_accuracy(accelerator, model, bank_loader, val_loader):.4f}")

    for epoch in range(train_loader.epoch, args.epochs):
        train_one_epoch(accelerator, model, train_loader, optimizer, scheduler, state, epoch, args)
        acc = knn_accuracy(accelerator, model, bank_loader, val_loader)
        is_best, state.best_acc = acc > state.best_acc, max(acc, state.best_acc)
        accelerator.print(f"epoch {epoch}  kNN accuracy {acc:.4f}{' *' if is_best else ''}")
        if is_best:
            accelerator.save_model(model, args.out / "model")
        accelerator.save_state()

    accelerator.load_model(model, args.out / "model")
    accelerator.save_model(model.encoder, args.out / "encoder")
    accelerator.print(f"final: kNN accuracy {knn_accuracy(accelerator, model, bank_loader, val_loader):.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--warmup-epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--clip", type=float, default=1.0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/embedder"))
    parser.add_argument("--resume", action="store_true", help="continue from OUT/checkpoints")
    main(parser.parse_args())
