"""Train a tiny character-level BART to normalise dates: 'march 3, 1987' -> '1987-03-03'.

paceline launch -n 2 examples/seq2seq.py --resume
"""

import argparse
import random
import string
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Sampler
from transformers import BartConfig, BartForConditionalGeneration

from paceline import Accelerator

PAD, BOS, EOS, IGNORE = 0, 1, 2, -100
VOCAB = ["<pad>", "<s>", "</s>", *string.ascii_lowercase, *string.digits, *" ,-/."]
STOI = {c: i for i, c in enumerate(VOCAB)}
FORMATS = [
    ("%B %d, %Y", "%Y-%m-%d"),
    ("%d %b %Y", "%Y-%m-%d"),
    ("%a %d %B %Y", "%Y-%m-%d"),
    ("%d.%m.%Y", "%Y-%m-%d"),
    ("%B %Y", "%Y-%m"),
]


def encode(text):
    return torch.tensor([STOI[c] for c in text] + [EOS])


def decode(ids):
    return "".join(VOCAB[i] for i in ids.tolist() if i > EOS)


def make_pairs(n, rng):
    pairs = {}
    while len(pairs) < n:
        day = date(1950, 1, 1) + timedelta(days=rng.randrange(80 * 365))
        src, tgt = rng.choice(FORMATS)
        pairs[day.strftime(src).lower()] = day.strftime(tgt)
    pairs = [(encode(src), encode(tgt)) for src, tgt in pairs.items()]
    rng.shuffle(pairs)
    return pairs


def collate(examples):
    src, tgt = zip(*examples, strict=True)
    input_ids = pad_sequence(src, batch_first=True, padding_value=PAD)
    return {
        "input_ids": input_ids,
        "attention_mask": (input_ids != PAD).long(),
        "labels": pad_sequence(tgt, batch_first=True, padding_value=IGNORE),
    }


class BucketBatchSampler(Sampler):
    """Shuffle, sort by length within pools of a few batches, then shuffle the batches."""

    def __init__(self, lengths, batch_size, seed, pool_batches=4):
        self.lengths, self.batch_size, self.seed = lengths, batch_size, seed
        self.pool_size, self.epoch = batch_size * pool_batches, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return (len(self.lengths) + self.batch_size - 1) // self.batch_size

    def __iter__(self):
        rng = random.Random(self.seed + self.epoch)
        order = rng.sample(range(len(self.lengths)), len(self.lengths))
        batches = []
        for start in range(0, len(order), self.pool_size):
            pool = sorted(order[start : start + self.pool_size], key=self.lengths.__getitem__)
            batches += [pool[i : i + self.batch_size] for i in range(0, len(pool), self.batch_size)]
        rng.shuffle(batches)
        return iter(batches)


@dataclass
class Progress:
    """The script's own variables, which go into each checkpoint."""

    step: int = 0
    best_loss: float = float("inf")
    bad_epochs: int = 0
    running: float = 0.0
    seen: int = 0


def compute_loss(model, batch, **kwargs):
    logits = model(
        batch["input_ids"],
        attention_mask=batch["attention_mask"],
        use_cache=False,
        decoder_input_ids=model.prepare_decoder_input_ids_from_labels(batch["labels"]),
    ).logits
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), ignore_index=IGNORE, **kwargs)


@torch.no_grad()
def evaluate(accelerator, model, loader, show=0):
    model.eval()
    total_loss, tokens, rows = 0.0, 0, []
    for batch in loader:
        total_loss += accelerator.reduce(compute_loss(model, batch, reduction="sum")).item()
        tokens += accelerator.reduce((batch["labels"] != IGNORE).sum()).item()
        out = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=12)
        rows += accelerator.gather_for_metrics(
            [tuple(map(decode, row)) for row in zip(batch["input_ids"], out, batch["labels"], strict=True)]
        )
    for src, pred, gold in rows[:show]:
        accelerator.print(f"    {src!r} -> {pred!r} (gold {gold!r})")
    return total_loss / tokens, sum(pred == gold for _, pred, gold in rows) / len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--train-size", type=int, default=2000)
    parser.add_argument("--val-size", type=int, default=150)
    parser.add_argument("--batch-size", type=int, default=24)
    parser.add_argument("--accum-steps", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--label-smoothing", type=float, default=0.1)
    parser.add_argument("--patience", type=int, default=4, help="stop after this many epochs without improvement")
    parser.add_argument("--log-every", type=int, default=20, help="in optimizer steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/seq2seq"))
    parser.add_argument("--resume", action="store_true", help="continue from OUT/checkpoints")
    args = parser.parse_args()

    model_dir = args.out / "model"
    torch.manual_seed(args.seed)
    accelerator = Accelerator(gradient_accumulation_steps=args.accum_steps, project_dir=args.out, keep_checkpoints=2)

    pairs = make_pairs(args.train_size + args.val_size, random.Random(args.seed))
    train_set, val_set = pairs[: args.train_size], pairs[args.train_size :]
    sampler = BucketBatchSampler([len(src) for src, _ in train_set], args.batch_size, args.seed)
    train_loader = DataLoader(train_set, batch_sampler=sampler, collate_fn=collate)
    val_loader = DataLoader(val_set, batch_size=64, collate_fn=collate)

    config = BartConfig(
        vocab_size=len(VOCAB),
        d_model=64,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=128,
        decoder_ffn_dim=128,
        max_position_embeddings=32,
        dropout=0.02,
        init_std=0.08,
        pad_token_id=PAD,
        bos_token_id=BOS,
        eos_token_id=EOS,
        decoder_start_token_id=BOS,
    )
    model = BartForConditionalGeneration(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.98), weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)

    model, optimizer, scheduler, train_loader, val_loader = accelerator.prepare(
        model, optimizer, scheduler, train_loader, val_loader
    )
    state = Progress()
    accelerator.register_for_checkpointing(state)
    if args.resume:
        accelerator.load_state()

    for epoch in range(train_loader.epoch, args.epochs):
        if state.bad_epochs >= args.patience:  # at the top, so that a run that has stopped stays stopped
            accelerator.print("early stopping")
            break
        model.train()
        sampler.set_epoch(epoch)
        for batch in train_loader:
            with accelerator.accumulate(model):
                loss = compute_loss(model, batch, label_smoothing=args.label_smoothing)
                accelerator.backward(loss)
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            state.running, state.seen = state.running + accelerator.mean(loss).item(), state.seen + 1
            if accelerator.sync_gradients:
                state.step += 1
                if state.step % args.log_every == 0:
                    accelerator.print(
                        f"  step {state.step:4d}  loss {state.running / state.seen:.3f}  "
                        f"lr {optimizer.param_groups[0]['lr']:.1e}"
                    )
                    state.running, state.seen = 0.0, 0
            if accelerator.should_stop:
                accelerator.print("stopped, and saved in", accelerator.save_state())
                return
        state.running, state.seen = 0.0, 0

        val_loss, exact = evaluate(accelerator, model, val_loader, show=2)
        scheduler.step(val_loss)
        accelerator.print(f"epoch {epoch}  val loss {val_loss:.4f}  exact match {exact:.3f}")
        if val_loss < state.best_loss:
            state.best_loss, state.bad_epochs = val_loss, 0
            accelerator.save_model(model, model_dir)
        else:
            state.bad_epochs += 1
        accelerator.save_state()

    accelerator.load_model(model, model_dir)
    val_loss, exact = evaluate(accelerator, model, val_loader, show=5)
    accelerator.print(f"final: exact match {exact:.3f} (val loss {val_loss:.4f})")
    accelerator.end_training()


if __name__ == "__main__":
    main()
