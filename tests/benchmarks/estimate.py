"""The errors of `estimate` and of `forecast`, and how long an estimate takes.

published/rows.csv has other people's measurements, each with its source. Their speeds are turned
into the seconds of what was timed. Only the Qwen2.5 rows have a peak that is comparable: the Qwen3
rows show no prefill, and the Llama rows are of a transformers that kept two caches.
published/shapes.json has each model's sizes, from its config or from the table in litgpt.
"""

import csv
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import accelerate.utils
import psutil
import torch
import transformers
from support.models import DISTILGPT2, FLAN_T5, SMOLLM, prompts

from llmprof_magic import Profiler, benchmark, estimate

PUBLISHED = Path(__file__).with_name("published")
SHAPES = json.loads((PUBLISHED / "shapes.json").read_bytes())
LONG_PROMPT = 6144
GPT2 = "openai-community/gpt2"
LLAMA_70B = SHAPES["Llama-2-7b-hf"] | {"hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B |= {"vocab_size": 128256, "max_position_embeddings": 131072, "dtype": "bfloat16"}


def duration():
    for what, config in (("Start-up", SHAPES["Qwen3-0.6B"]), ("A 70B model", LLAMA_70B)):
        start = time.perf_counter()
        estimate(config, gpu="A100 80GB", batch_size=4, prompt_tokens=8192)
        print(f"{what}: {time.perf_counter() - start:.1f} s")
    # The worker is nobody's child, but its arguments name its function and this process.
    marks = {"llmprof_magic.dryrun.worker:answer", str(os.getpid())}
    processes = psutil.process_iter(["cmdline"])
    (worker,) = (each for each in processes if marks <= set(each.info["cmdline"] or ()))
    print(f"The worker's RSS: {worker.memory_info().rss / 2**30:.2f} GiB")


def accelerates_bytes(config, dtype):
    """What `accelerate estimate-memory` gives for inference: the weights, and 20% more."""
    with accelerate.init_empty_weights():
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)
    model.tie_weights()
    return accelerate.utils.calculate_maximum_sizes(model)[0]


def range_s(result, timed, new):
    first = result["ttft_range_s"] if timed != "decode" else (0, 0)
    later = result["tpot_range_s"] if timed != "prefill" else (0, 0)
    return [ttft_s + (new - 1) * tpot_s for ttft_s, tpot_s in zip(first, later, strict=True)]


def published():
    print("model, batch, prompt: our peak, accelerate's, and 20% more; seconds and our range")
    inside = {"up to": [], "over": []}
    for row in csv.DictReader((PUBLISHED / "rows.csv").read_text().splitlines()):
        config = SHAPES[row["model"]] | {"max_position_embeddings": 32768}
        rows, prompt, new = (int(row[key]) for key in ("batch", "prompt_tokens", "new_tokens"))
        sizes = {"batch_size": rows, "prompt_tokens": prompt, "new_tokens": max(new, 1)}
        how = {"dtype": row["dtype"], "attention": row["attention"] or None}
        result = estimate(config, gpu=row["gpu"], **sizes, **how)
        line = f"{row['model']:22} {rows:3} {prompt:6}"
        if peak := int(row["peak_bytes"] or 0):
            theirs = accelerates_bytes(config, row["dtype"])
            errors = (
                size / peak - 1 for size in (result["torch_peak_bytes"], theirs, 1.2 * theirs)
            )
            line += "".join(f"{error:+8.1%}" for error in errors)
        low_s, high_s = range_s(result, row["timed"], new)
        seconds = float(row["seconds"])
        verdict = "inside" if low_s <= seconds <= high_s else f"{seconds / high_s:.2f} of the top"
        print(f"{line:58} {row['timed']:8}{seconds:8.3g} {low_s:8.3g} {high_s:8.3g}  {verdict}")
        inside["over" if prompt > LONG_PROMPT else "up to"].append(verdict == "inside")
    for side, each in inside.items():
        print(f"Prompts of {side} {LONG_PROMPT:,} tokens: {sum(each)} of {len(each)} are inside")


def like(rounds=5):
    """Each round profiles every model, so that both of a pair meet the same noise."""
    names = (DISTILGPT2, GPT2, SMOLLM)
    models = {
        n: transformers.AutoModelForCausalLM.from_pretrained(n, dtype="float32") for n in names
    }
    batch, lengths = prompts(64), {"min_new_tokens": 16, "max_new_tokens": 16}
    errors = {}
    for _ in range(rounds):
        runs = {
            name: benchmark(
                lambda m=model: m.generate(**batch, **lengths), repeat=3, progress=False
            )
            for name, model in models.items()
        }
        for known, asked in itertools.permutations(names, 2):
            sizes = {"prompt_tokens": 64, "new_tokens": 16}
            result = estimate(asked, dtype="float32", like=runs[known], **sizes)
            for key in ("ttft_s", "tpot_s"):
                error = result[key] / runs[asked].requests[key].median() - 1
                errors.setdefault((known, asked, key), []).append(error)
    for (known, asked, key), each in errors.items():
        listed = " ".join(f"{error:+.0%}" for error in each)
        print(f"{known} to {asked}, {key}: median {statistics.median(each):+.0%} ({listed})")


def forecast(name, dtype, rows, prompt, new):
    """Run in a fresh process, since RAM that was once taken is not always given back."""
    auto = (
        transformers.AutoModelForSeq2SeqLM if name == FLAN_T5 else transformers.AutoModelForCausalLM
    )
    model, profiles = auto.from_pretrained(name, dtype=dtype), []
    for count in (rows, 4 * rows):
        with Profiler() as profiler:
            model.generate(**prompts(*[prompt] * count), min_new_tokens=new, max_new_tokens=new)
        profiles.append(profiler.result)
    ours, real = profiles[0].forecast(4 * rows, prompt, new), profiles[1].summary["ram_peak_bytes"]
    error = f"{ours['peak_bytes'] / real - 1:+.1%}" if ours["peak_bytes"] else ours["reason"]
    print(f"{name}, {dtype}, {rows} x {prompt} + {new}, then 4 times the batch: {error}")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    if sys.argv[1:]:
        forecast(*json.loads(sys.argv[1]))
        sys.exit()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    duration()
    published()
    like()
    for case in (
        (DISTILGPT2, "float32", 1, 32, 16),
        (DISTILGPT2, "float32", 4, 512, 4),
        (GPT2, "float32", 4, 16, 48),
        (SMOLLM, "float32", 4, 256, 4),
        (SMOLLM, "bfloat16", 1, 64, 4),
        (FLAN_T5, "float32", 8, 256, 4),
    ):
        subprocess.run([sys.executable, __file__, json.dumps(case)], check=True)
