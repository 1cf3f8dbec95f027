"""Train a GAN on scikit-learn's handwritten digits, and export a running average of the generator's weights.

    paceline launch -n 2 examples/gan.py runs/gan

On SIGTERM it saves and ends. The same command then goes on from there.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from paceline import Accelerator, set_seed

NOISE = 16


def make_generator():
    layers = [nn.Linear(NOISE, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, 64), nn.Sigmoid())


def make_critic():
    return nn.Sequential(
        nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1)
    )


@torch.no_grad()
def distance(generator, images):
    """From a made image to the nearest real one, on average."""
    noise = torch.randn(500, NOISE, generator=torch.Generator().manual_seed(0))
    return torch.cdist(generator(noise.to(images.device)), images).min(1).values.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints and the trained model")
    parser.add_argument("--epochs", type=int, default=60)
    arguments = parser.parse_args()
    set_seed(0)
    accelerator = Accelerator(project_dir=arguments.folder, keep_checkpoints=2)

    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    generator, critic = make_generator(), make_critic()
    of_generator, of_critic = (torch.optim.Adam(each.parameters(), 1e-3, (0.5, 0.999)) for each in (generator, critic))
    generator, critic, of_generator, of_critic, loader = accelerator.prepare(
        generator, critic, of_generator, of_critic, DataLoader(images, batch_size=64, shuffle=True)
    )
    average = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.99)).eval()
    accelerator.register_for_checkpointing(average)

    accelerator.load_state()
    for epoch in range(loader.epoch, arguments.epochs):
        for real in loader:
            made = generator(torch.randn(len(real), NOISE, device=real.device))
            of_critic.zero_grad()
            accelerator.backward(F.softplus(-critic(real)).mean() + F.softplus(critic(made.detach())).mean())
            of_critic.step()

            of_generator.zero_grad()
            accelerator.backward(F.softplus(-critic(made)).mean())
            of_generator.step()
            average.update_parameters(generator)
            if accelerator.should_stop:
                accelerator.print("Saved in", accelerator.save_state())
                return
        accelerator.print(f"Epoch {epoch}: distance {distance(average, images.to(accelerator.device)):.3f}")
        accelerator.save_state(blocking=False)
    accelerator.save_model(average.module, arguments.folder / "model")
    accelerator.end_training()


if __name__ == "__main__":
    main()
