"""Run a language model in less memory than its weights take. The rest is read from its files as it is needed.

python examples/generate_within_budget.py --budget 400MB
"""

import argparse
from collections import Counter

import psutil
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from paceline import init_empty_weights, load_checkpoint_and_dispatch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2", help="a Hub id or a folder")
parser.add_argument("--budget", default="400MB")
parser.add_argument("--prompt", default="The best way to run a large model is")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
with init_empty_weights():
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model)).eval()
before = psutil.Process().memory_info().rss
load_checkpoint_and_dispatch(model, options.model, device_map="auto", max_memory={"cpu": options.budget})
print("Parts on each device:", dict(Counter(model.hf_device_map.values())))

batch = tokenizer(options.prompt, return_tensors="pt")
tokens = model.generate(**batch, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(tokens[0]))
size, gained = sum(each.nbytes for each in model.parameters()), psutil.Process().memory_info().rss - before
print(f"The weights take {size / 1e6:.0f} MB, and the process has grown by {gained / 1e6:.0f} MB.")
