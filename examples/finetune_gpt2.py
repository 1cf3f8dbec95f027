"""Fine-tune distilgpt2 on a text file, or on the topics of Python's own help.

    paceline launch -n 2 examples/finetune_gpt2.py [FILE]

Paragraphs differ in length, so processes hold different numbers of tokens. The loss is weighted by them.
"""

import argparse
import math
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.progress import track
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from paceline import Accelerator, set_seed

MODEL = "distilbert/distilgpt2"
TOKENS = 64


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text, with blank lines between paragraphs")
    parser.add_argument("--samples", type=int, default=440, help="use at most this many pieces of text")
    parser.add_argument("--batch-size", type=int, default=8, help="over all processes")
    parser.add_argument("--output", type=Path, help="a folder for the trained model")
    arguments = parser.parse_args()
    try:
        arguments.text = arguments.file.read_text("utf-8-sig") if arguments.file else "\n\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.file} as UTF-8 text: {error}")
    return arguments


def split_into_pieces(text, tokenizer):
    # Each paragraph once, or a repeat could be both trained and validated on.
    paragraphs = dict.fromkeys(" ".join(each.split()) for each in re.split(r"\n\s*\n", text))
    encoded = tokenizer(list(paragraphs), verbose=False).input_ids
    pieces = (ids[start : start + TOKENS] for ids in encoded for start in range(0, len(ids), TOKENS))
    return [{"input_ids": piece} for piece in pieces if len(piece) > 1]


@torch.no_grad()
def perplexity(accelerator, model, loader):
    model.eval()
    total = tokens = 0
    for batch in loader:
        count = batch["attention_mask"][:, 1:].sum()
        summed = accelerator.reduce({"loss": model(**batch).loss * count, "tokens": count})
        total, tokens = total + summed["loss"], tokens + summed["tokens"]
    model.train()
    return math.exp(total / tokens)


def main():
    arguments = parse_arguments()
    set_seed(0)
    accelerator = Accelerator()
    with accelerator.main_process_first():
        tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(samples):
        batch = tokenizer.pad(samples, return_tensors="pt")
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    pieces = split_into_pieces(arguments.text, tokenizer)
    used = min(len(pieces), arguments.samples)
    if used < 2:
        raise SystemExit(f"Training and validation need a piece of text each, but there are {used} in all.")
    held_out = max(used // 11, 1)
    train_set, validation_set, _ = random_split(pieces, [used - held_out, held_out, len(pieces) - used])
    train_loader = DataLoader(train_set, arguments.batch_size, shuffle=True, collate_fn=collate)
    validation_loader = DataLoader(validation_set, arguments.batch_size, collate_fn=collate)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    steps = math.ceil(len(train_loader) / accelerator.gradient_accumulation_steps)
    scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model, optimizer, scheduler, train_loader, validation_loader = accelerator.prepare(
        model, optimizer, scheduler, train_loader, validation_loader
    )

    accelerator.print(f"Perplexity before: {perplexity(accelerator, model, validation_loader):.1f}")
    for batch in track(train_loader, "Training", disable=not accelerator.is_main_process):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.print(f"Perplexity after: {perplexity(accelerator, model, validation_loader):.1f}")

    if arguments.output:
        accelerator.save_model(model, arguments.output)
        if accelerator.is_main_process:
            tokenizer.save_pretrained(arguments.output)
    accelerator.end_training()


if __name__ == "__main__":
    main()
