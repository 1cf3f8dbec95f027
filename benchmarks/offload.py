"""Inference from disk, beside Accelerate, the model in memory, and the disk's own speed."""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from offload_worker import read_in_sequence, write_large

WORKER = Path(__file__).with_name("offload_worker.py")


def run(options, name, library, folder, *rest):
    python = sys.executable if library == "paceline" else options.peer
    result = folder / "result.json"
    job = subprocess.run([python, WORKER, name, library, folder, result, *rest], capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{name} on {library} failed:\n{job.stderr}")
    shutil.rmtree(folder / "offload", ignore_errors=True)
    return json.loads(result.read_text())


def bench_decoding(options, spread):
    rounds = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            rounds.append([run(options, "decode", each, Path(folder)) for each in ("torch", "accelerate", "paceline")])
    if len({str(each["output"]) for sides in rounds for each in sides}) > 1:
        sys.exit("The three did not decode the same tokens.")
    print("| GPT-2 | In memory | Accelerate from disk | Paceline from disk | Speed-up | Against memory |")
    print("|---|---|---|---|---|---|")
    for title, key in (("A token", "token_ms"), ("From nothing to the first token", "first_ms")):
        times = " | ".join(f"{median(sides[at][key] for sides in rounds):.0f} ms" for at in range(3))
        ratios = (spread([sides[at][key] / sides[2][key] for sides in rounds]) for at in (1, 0))
        print(f"| {title} | {times} | {' | '.join(ratios)} |", flush=True)


def bench_large(options, spread):
    runs = {"accelerate": [], "paceline": []}
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        write_large(folder := Path(name))
        for _ in range(options.rounds):
            for library, results in runs.items():
                results.append(result := run(options, "large", library, folder, "1GB"))
                result["read_s"] = read_in_sequence(folder, result["streamed"])
    outputs = [results[0]["output"] for results in runs.values()]
    if not all(math.isclose(*pair, abs_tol=1e-3) for pair in zip(*outputs, strict=True)):
        sys.exit(f"The two gave different outputs: {outputs}")
    print("| 4.3 GB in 1 GB | Load | Streamed | A cold pass | Reading that | Ratio | Memory gained | Whole process |")
    print("|---|---|---|---|---|---|---|---|")
    for library, results in runs.items():
        middle = {key: median(each[key] for each in results) for key in results[0] if key != "output"}
        print(
            f"| {library} | {middle['load_s']:.2f} s | {middle['streamed'] / 1e9:.2f} GB | {middle['pass_s']:.2f} s "
            f"| {middle['read_s']:.2f} s | {spread([each['pass_s'] / each['read_s'] for each in results])} "
            f"| {middle['growth'] / 1e6:.0f} MB | {middle['peak'] / 1e6:.0f} MB |",
            flush=True,
        )
