"""`tune` against an exhaustive search, and its pasted code against the speed that it reported.

Each stage takes minutes. The last holds both winners against the baseline, in turns.
"""

import itertools
import statistics
import subprocess
import sys
import time

from support.models import SMOLLM

from llmprof_magic import compare_models, tune
from llmprof_magic.bench.models.job import DEFAULT_PROMPT
from llmprof_magic.bench.scheduler import turns

RATE = "output_tokens_per_s"
BUDGET_S = 180
USE = f"""
import time
inputs = tokenizer({DEFAULT_PROMPT!r}, return_tensors="pt")
settings = dict(min_new_tokens=32, max_new_tokens=32, do_sample=False, **generate_kwargs)
for runs in (2, 5):
    start = time.perf_counter()
    for _ in range(runs):
        model.generate(**inputs, **settings)
print(32 * runs / (time.perf_counter() - start))
"""


def every_variant():
    """Each precision, plain and with each other remedy. Compiling takes minutes, so it is rarer."""
    dtypes = [{"dtype": name} for name in ("float32", "float16", "bfloat16")]
    plain = ({}, {"attention": "eager"}, {"cache": "static"}, {"torch_threads": 1})
    quantised = ({"quantize": name} for name in ("int8", "int8-dynamic", "nf4"))
    for dtype, other in itertools.product(dtypes, [*plain, *quantised]):
        yield dtype | other
    for dtype in dtypes[1:]:
        yield dtype | {"compile": True}


def speed_of(code):
    return float(subprocess.check_output([sys.executable, "-c", code + USE]).split()[-1])


def main():
    start = time.monotonic()
    tuned = tune(SMOLLM, dtype="float32", budget_s=BUDGET_S, progress=False)
    print(tuned, f"\nIt took {time.monotonic() - start:.0f} s of {BUDGET_S}.", flush=True)
    pasted = [speed_of(tuned.code) for _ in range(3)]
    print(f"Reported {tuned.table[RATE][tuned.best]:.1f} tok/s; pasted:", pasted, flush=True)

    variants = {", ".join(f"{k}={v}" for k, v in each.items()): each for each in every_variant()}
    every = compare_models(SMOLLM, variants=variants, quality=True, repeat=2, progress=False)
    print(every.table[[RATE, "kl_divergence", "setup_s", "verdict"]].to_string(), flush=True)

    codes = {"baseline": every._data.rows[0].code, "tune": tuned.code, "exhaustive": every.code}
    speeds = {code: [] for code in codes.values()}
    for _, code in turns(list(speeds), 4):
        speeds[code].append(speed_of(code))
    base, ours, best = (statistics.median(speeds[code]) for code in codes.values())
    print(
        f"tune: {tuned.best}, {ours / base:.2f} times. Exhaustive: {every.best}, {best / base:.2f}."
    )
    print(f"tune reaches {(ours - base) / (best - base):.0%} of the best gain.")


if __name__ == "__main__":
    main()
