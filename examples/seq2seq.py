"""Train a small BART from scratch to turn dates such as "3 March 1987" into "1987-03-03". Nothing is downloaded.

    paceline launch -n 2 examples/seq2seq.py runs/dates

Each evaluation generates its answers. On SIGTERM it saves and ends. The same command then goes on from there.
"""

import argparse
import random
from datetime import date
from pathlib import Path

import torch
from torch.utils.data import DataLoader, random_split
from transformers import BartConfig, BartForConditionalGeneration, ByT5Tokenizer

from paceline import Accelerator, set_seed

FORMATS = ["%d %B %Y", "%b %d, %Y", "%d.%m.%Y"]


def written_dates(count):
    days = map(
        date.fromordinal, random.sample(range(date(1900, 1, 1).toordinal(), date(2100, 1, 1).toordinal()), count)
    )
    return [(day.strftime(random.choice(FORMATS)).lstrip("0"), day.isoformat()) for day in days]


@torch.no_grad()
def accuracy(accelerator, model, tokenizer, loader):
    model.eval()
    answers, wanted = [], []
    for batch in loader:
        output = model.generate(batch.input_ids, attention_mask=batch.attention_mask, max_new_tokens=12)
        answers += tokenizer.batch_decode(output, skip_special_tokens=True)
        wanted += tokenizer.batch_decode(batch.labels, skip_special_tokens=True)
    answers, wanted = accelerator.gather_for_metrics((answers, wanted))
    return sum(answer == truth for answer, truth in zip(answers, wanted, strict=True)) / len(wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints and the trained model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=5000, help="make this many dates")
    arguments = parser.parse_args()
    set_seed(0)
    accelerator = Accelerator(project_dir=arguments.folder, keep_checkpoints=2)

    tokenizer, sizes = ByT5Tokenizer(), {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
    shape = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "decoder_start_token_id": 2, "eos_token_id": 1, "forced_eos_token_id": None}
    config = BartConfig(vocab_size=len(tokenizer), d_model=64, init_std=0.1, dropout=0.0, **shape, **tokens)
    model = BartForConditionalGeneration(config)

    def collate(pairs):
        texts, targets = map(list, zip(*pairs, strict=True))
        return tokenizer(texts, text_target=targets, padding=True, return_tensors="pt")

    train_set, test_set = random_split(written_dates(arguments.samples), [0.95, 0.05])
    train_loader = DataLoader(train_set, batch_size=32, shuffle=True, collate_fn=collate)
    test_loader = DataLoader(test_set, batch_size=64, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, arguments.epochs * len(train_loader))
    model, optimizer, scheduler, train_loader, test_loader = accelerator.prepare(
        model, optimizer, scheduler, train_loader, test_loader
    )

    accelerator.load_state()
    for epoch in range(train_loader.epoch, arguments.epochs):
        model.train()
        for batch in train_loader:
            accelerator.backward(model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if accelerator.should_stop:
                accelerator.print("Saved in", accelerator.save_state())
                return
        accelerator.print(f"Epoch {epoch}: {accuracy(accelerator, model, tokenizer, test_loader):.1%} right")
        accelerator.save_state(blocking=False)
    accelerator.save_model(model, arguments.folder / "model")
    if accelerator.is_main_process:
        tokenizer.save_pretrained(arguments.folder / "model")
    accelerator.end_training()


if __name__ == "__main__":
    main()
