"""Teach a sentence embedder to match the functions of Python's library with their summaries.

    paceline launch -n 2 examples/embedder.py runs/embedder

Every other pair of the global batch is a negative, so the loss needs the embeddings of all processes.
On SIGTERM it saves and ends. The same command then goes on from there.
"""

import argparse
import importlib
import inspect
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, random_split
from transformers import AutoModel, AutoTokenizer

from paceline import Accelerator, set_seed

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ["calendar", "codecs", "heapq", "inspect", "math", "operator", "os", "shutil", "socket", "statistics", "time"]


def names_and_summaries():
    names = {}
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            if function.__doc__ and not name.startswith("_"):
                names[function.__doc__.strip().splitlines()[0]] = f"{module}.{name}"
    return [(name, summary) for summary, name in names.items() if name.partition(".")[2] not in summary]


def embed(model, texts):
    mask = texts.attention_mask[..., None]
    return F.normalize((model(**texts).last_hidden_state * mask).sum(1) / mask.sum(1))


@torch.no_grad()
def accuracy(accelerator, model, loader):
    """How often a name is nearest to its own summary."""
    model.eval()
    batches = [accelerator.gather_for_metrics((embed(model, names), embed(model, texts))) for names, texts in loader]
    names, summaries = map(torch.cat, zip(*batches, strict=True))
    return ((names @ summaries.T).argmax(1).cpu() == torch.arange(len(names))).float().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints and the trained model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=400, help="use this many pairs")
    arguments = parser.parse_args()
    set_seed(0)
    accelerator = Accelerator(project_dir=arguments.folder, keep_checkpoints=2)
    with accelerator.main_process_first():
        tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)

    def collate(pairs):
        return tuple(tokenizer(list(texts), padding=True, return_tensors="pt") for texts in zip(*pairs, strict=True))

    train_set, test_set = random_split(names_and_summaries()[: arguments.samples], [0.8, 0.2])
    model, optimizer, train_loader, test_loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=3e-5),
        DataLoader(train_set, batch_size=32, shuffle=True, collate_fn=collate),
        DataLoader(test_set, batch_size=32, collate_fn=collate),
    )

    accelerator.load_state()
    for epoch in range(train_loader.epoch, arguments.epochs):
        model.train()
        for batch in train_loader:
            names, summaries = (accelerator.gather(embed(model, texts), grad=True) for texts in batch)
            scores = 20 * names @ summaries.T
            accelerator.backward(F.cross_entropy(scores, torch.arange(len(scores), device=scores.device)))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.should_stop:
                accelerator.print("Saved in", accelerator.save_state())
                return
        accelerator.print(f"Epoch {epoch}: accuracy {accuracy(accelerator, model, test_loader):.1%}")
        accelerator.save_state(blocking=False)
    accelerator.save_model(model, arguments.folder / "model")
    if accelerator.is_main_process:
        tokenizer.save_pretrained(arguments.folder / "model")
    accelerator.end_training()


if __name__ == "__main__":
    main()
