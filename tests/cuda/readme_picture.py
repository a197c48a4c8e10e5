"""Takes the README's picture: `python3 dev.py cuda tests/cuda/readme_picture.py`."""

import pytest
from support.lab import Lab
from support.tools import ROOT

SET_UP = """%load_ext llmprof_magic
import time, torch, transformers
config = transformers.LlamaConfig(
    name_or_path="random-llama-6b", num_key_value_heads=2, pad_token_id=0, eos_token_id=None
)
def load():
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
prompts = torch.full((3, 4), 5, device="cuda")
load().generate(prompts[:1], max_new_tokens=2)
torch.cuda.empty_cache()
time.sleep(2)"""
CELL = """%%llmprof run --no-live
model = load()
model.generate(prompts[:1], max_new_tokens=96)
model.generate(prompts[:3], max_new_tokens=96);"""


@pytest.mark.cuda("T4")
def test_the_picture_shows_vram_and_power(gpus, page, tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATED_WORK_LIMIT", "1e5")
    with Lab(tmp_path) as lab:
        page.set_viewport_size({"width": 1100, "height": 1500})
        notebook = lab.new(page, SET_UP, CELL)
        notebook.run_all()
        notebook.wait_for(".llmprof-card").locator("img").first.wait_for(state="hidden")
        assert {"vram", "power"} <= notebook.points(".llmprof-card >").keys()
        page.locator(".jp-Cell").nth(1).screenshot(path=ROOT / "docs/images/gpu-card.png")
