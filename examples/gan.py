"""DCGAN on scikit-learn's 8x8 digits, with spectral norm, lazy R1 and an EMA generator.

paceline launch -n 2 examples/gan.py --resume
"""

import argparse
import copy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, TensorDataset

from paceline import Accelerator


class Generator(nn.Module):
    def __init__(self, nz, ch):
        super().__init__()
        self.fc = nn.Linear(nz, ch * 2 * 2 * 2)
        self.net = nn.Sequential(
            nn.BatchNorm2d(ch * 2),
            nn.ReLU(True),
            nn.ConvTranspose2d(ch * 2, ch, 4, 2, 1, bias=False),
            nn.BatchNorm2d(ch),
            nn.ReLU(True),
            nn.ConvTranspose2d(ch, 1, 4, 2, 1),
            nn.Tanh(),
        )

    def forward(self, z):
        return self.net(self.fc(z).view(z.size(0), -1, 2, 2))


class Discriminator(nn.Module):
    def __init__(self, ch):
        super().__init__()
        self.net = nn.Sequential(
            spectral_norm(nn.Conv2d(1, ch, 4, 2, 1)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Conv2d(ch, ch * 2, 4, 2, 1)),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(ch * 2 * 2 * 2, 1),
        )

    def forward(self, x):
        return self.net(x).squeeze(1)


@dataclass
class Progress:
    """The script's own variables, which go into each checkpoint."""

    step: int = 0
    best_fd: float = float("inf")
    best_epoch: int = -1
    d_losses: list = field(default_factory=list)
    g_losses: list = field(default_factory=list)


@torch.no_grad()
def update_ema(ema, model, decay):
    for p_ema, p in zip(ema.parameters(), model.parameters(), strict=True):
        p_ema.lerp_(p, 1 - decay)
    for b_ema, b in zip(ema.buffers(), model.buffers(), strict=True):
        b_ema.copy_(b)


def frechet_distance(a, b):
    cov_a, cov_b = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    cross = np.sqrt(np.linalg.eigvals(cov_a @ cov_b).real.clip(min=0)).sum()
    return float(((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(cov_a + cov_b) - 2 * cross)


def save_grid(images, path):
    grid = images.view(8, 8, 8, 8).permute(0, 2, 1, 3).reshape(64, 64)
    path.write_bytes(b"P5 64 64 255\n" + ((grid + 1) * 127.5).byte().cpu().numpy().tobytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--nz", type=int, default=32, help="latent size")
    parser.add_argument("--ch", type=int, default=32, help="base channel count")
    parser.add_argument("--lr-g", type=float, default=1e-3)
    parser.add_argument("--lr-d", type=float, default=2e-3)
    parser.add_argument("--r1-gamma", type=float, default=0.1)
    parser.add_argument("--r1-every", type=int, default=4)
    parser.add_argument("--ema-decay", type=float, default=0.98)
    parser.add_argument("--log-every", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/gan"))
    parser.add_argument("--resume", action="store_true", help="continue from OUT/checkpoints")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    accelerator = Accelerator(project_dir=args.out, keep_checkpoints=2)
    device = accelerator.device

    pixels = load_digits().data.astype(np.float32) / 8 - 1
    dataset = TensorDataset(torch.from_numpy(pixels).view(-1, 1, 8, 8))
    loader = DataLoader(dataset, batch_size=args.batch_size, shuffle=True, drop_last=True)
    pca = PCA(32, random_state=0).fit(pixels)
    real_feats = pca.transform(pixels)

    G, D = Generator(args.nz, args.ch), Discriminator(args.ch)
    G_ema = copy.deepcopy(G).eval().requires_grad_(False)
    opt_g = torch.optim.Adam(G.parameters(), lr=args.lr_g, betas=(0.5, 0.999))
    opt_d = torch.optim.Adam(D.parameters(), lr=args.lr_d, betas=(0.5, 0.999))
    fixed_z = torch.randn(2000, args.nz, device=device)

    D = accelerator.prepare_model(D, shard=False)  # the R1 penalty cannot pass through shards
    G, G_ema, opt_g, opt_d, loader = accelerator.prepare(G, G_ema, opt_g, opt_d, loader)
    state = Progress()
    accelerator.register_for_checkpointing(state)
    if args.resume:
        accelerator.load_state()

    for epoch in range(loader.epoch, args.epochs):
        for (real,) in loader:
            fake = G(torch.randn(real.size(0), args.nz, device=device))

            # discriminator
            do_r1 = state.step % args.r1_every == 0
            real_logits = D(real.requires_grad_(do_r1))
            loss_d = F.softplus(-real_logits).mean() + F.softplus(D(fake.detach())).mean()
            if do_r1:
                (grad,) = torch.autograd.grad(real_logits.sum(), real, create_graph=True)
                loss_d = loss_d + args.r1_gamma / 2 * args.r1_every * grad.square().sum((1, 2, 3)).mean()
            opt_d.zero_grad()
            accelerator.backward(loss_d)
            opt_d.step()

            # generator
            D.requires_grad_(False)
            loss_g = F.softplus(-D(fake)).mean()
            opt_g.zero_grad()
            accelerator.backward(loss_g)
            opt_g.step()
            D.requires_grad_(True)

            state.step += 1
            update_ema(G_ema, G, min(args.ema_decay, (1 + state.step) / (10 + state.step)))
            state.d_losses.append(accelerator.mean(loss_d).item())
            state.g_losses.append(accelerator.mean(loss_g).item())
            if state.step % args.log_every == 0:
                accelerator.print(
                    f"  step {state.step:5d}  loss_d {np.mean(state.d_losses):.3f}  "
                    f"loss_g {np.mean(state.g_losses):.3f}"
                )
                state.d_losses, state.g_losses = [], []
            if accelerator.should_stop:
                accelerator.print("stopped, and saved in", accelerator.save_state())
                return

        with torch.no_grad():
            samples = G_ema(fixed_z)
        fd = frechet_distance(real_feats, pca.transform(samples.flatten(1).cpu().numpy()))
        if accelerator.is_main_process:
            save_grid(samples[:64], args.out / f"samples_{epoch:03d}.pgm")
        accelerator.print(f"epoch {epoch}  frechet distance {fd:.3f}")

        if fd < state.best_fd:
            state.best_fd, state.best_epoch = fd, epoch
            accelerator.save_model(G_ema, args.out / "model")
        accelerator.save_state()

    accelerator.print(f"final: best frechet distance {state.best_fd:.3f} (epoch {state.best_epoch})")
    accelerator.end_training()


if __name__ == "__main__":
    main()
