"""The error of `forecast` at four times the batch: python tests/benchmarks/forecast_error.py

Each case runs in a fresh process: a warm-up, the profiled batch, and then the larger one for real.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

CASES = [
    ("distilbert/distilgpt2", "float32", 1, 32, 16),
    ("distilbert/distilgpt2", "float32", 4, 512, 4),
    ("openai-community/gpt2", "float32", 4, 16, 48),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", 4, 256, 4),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16", 1, 64, 4),
    ("google/flan-t5-small", "float32", 8, 256, 4),
    # One random, wide layer, so that activations outweigh everything else.
    ("wide/llama", "float32", 2, 1024, 2),
    ("wide/llama", "bfloat16", 2, 1024, 2),
    ("wide/gpt_neox", "float32", 2, 1024, 2),
    ("wide/gemma2", "float32", 2, 1024, 2),
    ("wide/phi3", "float32", 1, 256, 2),
    ("wide/bloom", "float32", 2, 1024, 2),
]


def measure(name, dtype, batch_size, prompt_tokens, new_tokens):
    import torch
    import transformers

    from llmprof_magic import Profiler

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    if name.startswith("wide/"):
        sizes = {"hidden_size": 128, "intermediate_size": 8192, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "pad_token_id": 0}
        config = transformers.AutoConfig.for_model(name[5:], vocab_size=9000, **sizes)
        model = auto.from_config(config, dtype=getattr(torch, dtype)).eval()
    else:
        model = auto.from_pretrained(name, dtype=dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    def profile(rows, width, new):
        ids = torch.randint(100, 9000, (rows, width), device=model.device)
        with Profiler() as profiler:
            model.generate(ids, min_new_tokens=new, max_new_tokens=new)
        return profiler.result

    profile(1, 8, 2)
    small = profile(batch_size, prompt_tokens, new_tokens)
    foretold = small.forecast(4 * batch_size, prompt_tokens, new_tokens)
    real, before = profile(4 * batch_size, prompt_tokens, new_tokens).memory, small.memory
    guess = foretold["peak_bytes"]
    error = f"error {guess / real['peak_bytes'] - 1:+.1%}" if guess else foretold["reason"]
    return (
        f"{name.split('/')[1]:22} {dtype:9} {batch_size}x{prompt_tokens}+{new_tokens}: peak "
        f"{before['peak_bytes'] >> 20} -> {real['peak_bytes'] >> 20} MiB, "
        f"{error}, "
        f"cache error {foretold['kv_cache_bytes'] - real['kv_cache_bytes']} bytes"
    )


if __name__ == "__main__":
    for case in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, *case).result(), flush=True)
