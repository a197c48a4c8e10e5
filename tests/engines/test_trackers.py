"""The recipes for experiment trackers, as they stand in docs/recipes.md. Nothing is uploaded."""

import pytest
from support.manual import cells
from support.models import prompts, tiny
from support.tools import library

from llmprof_magic import Profiler, load

pytestmark = pytest.mark.engine
MLFLOW, WANDB = cells("docs/recipes.md", "Logging to MLflow or W&B")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Profiler(label="mine", tags={"commit": "abc"}) as profiler:
        tiny().generate(**prompts(5), max_new_tokens=4)
    assert profiler.result.summary["gpu_energy_j"] is None
    return profiler.result


def test_mlflow_keeps_the_figures_and_a_result_that_opens(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    mlflow = library("mlflow")
    exec(MLFLOW, {"run": run})
    logged = mlflow.last_active_run()
    assert logged.info.run_name == "mine"
    assert logged.data.params["commit"] == "abc"
    assert logged.data.metrics["output_tokens"] == 4
    assert logged.data.metrics.keys() == run.metrics().keys()
    (saved,) = tmp_path.glob("mlruns/**/run.json")
    assert load(saved).summary == run.summary
    assert saved.with_suffix(".html").exists()


def test_wandb_keeps_the_figures_and_both_files(run, stand_in, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    # Its description of the machine would ask a cloud's metadata service.
    for name in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    for name in ("BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"):
        monkeypatch.setenv(f"WANDB_{name}", stand_in.url)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb, names = library("wandb"), {"run": run}
    try:
        exec(f"{WANDB}\n    logged = dict(tracker.summary), dict(tracker.config)", names)
    finally:
        wandb.teardown()
    summary, config = names["logged"]
    assert config["commit"] == "abc"
    assert summary["output_tokens"] == 4
    assert summary.keys() >= run.metrics().keys()
    staged = [path.read_bytes() for path in tmp_path.glob("artifacts/staging/*")]
    assert sorted(staged) == sorted(path.read_bytes() for path in tmp_path.glob("run.*"))
    assert len(staged) == 2
    assert stand_in.requests == []
