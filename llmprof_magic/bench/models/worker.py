"""What runs in a model's worker process: it loads one model, and measures each batch size."""

import statistics
from typing import Any

from llmprof_magic.bench.models import libraries
from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.process import Measured
from llmprof_magic.bench.models.scoring import score, score_if_broken
from llmprof_magic.bench.models.variants import QUANTISERS
from llmprof_magic.bench.models.workload import Workload
from llmprof_magic.bench.repeat.runner import TrialRunner, free_memory
from llmprof_magic.bench.repeat.trial import Trial
from llmprof_magic.data.comparison import Row
from llmprof_magic.data.recording import Recording
from llmprof_magic.display.progress import Progress, Update
from llmprof_magic.errors import LLMProfError, OptionError, describe
from llmprof_magic.options import RepeatOptions
from llmprof_magic.workers.child import Parent


class _ForwardedProgress(Progress):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def update(self, update: Update) -> None:
        self._parent.send(update)


def measure(job: Job, parent: Parent) -> None:
    workload, load = _load(job)
    # Smallest first, since an allocator keeps some of the memory that a larger batch has used.
    for size in sorted(job.batch_sizes):
        row = _measure_row(job, workload, size, _ForwardedProgress(parent), load)
        free_memory()
        # Wait while the parent draws the row, so that drawing does not slow the next runs.
        parent.send(Measured(size, row), wait=True)
    if job.scored:  # Last, so that scoring adds to no row's time or memory.
        parent.send(Update("quality", 1.0))
        can_time = job.times_compiling and job.batch_sizes and not row.recording.error
        gain = workload.gain_of_compiling() if can_time else None
        parent.send(score(job, workload)._replace(gain_of_compiling=gain))
    elif broken := score_if_broken(workload):
        parent.send(broken)


def _load(job: Job) -> tuple[Workload, Recording]:
    """Return the loaded model, and the recording of its loading."""
    try:
        workload = _workload_of(job)
        # No journal is kept, since the parent reports a crash and a cancel kills on purpose.
        loader = Trial(workload.load, job.sampling, RepeatOptions())
        loader.run_block()
    except LLMProfError:
        raise
    except Exception as error:
        missing = error.name if isinstance(error, ImportError) else None
        if missing in ("torch", "transformers", "huggingface_hub"):
            remedy = "Run `pip install torch transformers`."
            raise OptionError(f"{describe(error)}. {remedy}") from None
        cause = libraries.outdated_library(error) or f"Loading failed ({describe(error)})."
        raise LLMProfError(cause) from None
    return workload, loader.recording()


def _workload_of(job: Job) -> Workload:
    if job.is_gguf:
        libraries.require("llama_cpp", "A GGUF file", "llama-cpp-python")
        from llmprof_magic.bench.models.gguf_workload import GgufWorkload

        return GgufWorkload(job)
    if how := job.variant.quantize:  # This saves importing torch if the library is missing.
        libraries.require(QUANTISERS[how].library, how)
    from llmprof_magic.bench.models.torch_workload import TorchWorkload

    return TorchWorkload(job)


def _measure_row(
    job: Job, workload: Workload, size: int, progress: Progress, load: Recording
) -> Row:
    batches: list[Any] = []
    plan = job.plan
    warmup_part = slice(1)
    if job.variant.compile or "static" in (job.variant.cache or ""):
        # Warm up on every batch, twice: each new shape is compiled, and is compiled again once
        # the cache has grown to the longest sequence.
        plan = plan.replace(warmup=plan.warmup and max(plan.warmup, 2))
        warmup_part = slice(None)

    def run() -> None:
        workload.run(batches[warmup_part] if trial.warmups < plan.warmup else batches)

    trial = Trial(run, job.sampling.replace(label=None), plan)
    failure = None
    try:
        batches += workload.batches(size)
        TrialRunner(progress).run(trial)
    except LLMProfError as error:
        failure = str(error)
    except Exception as error:
        failure = libraries.outdated_library(error) or describe(error)
    recording = trial.recording() if trial.started else Recording("", "", "error", 0.0, runs=[])
    recording.error = failure
    recording.load = load
    recording.add_notes(workload.notes)
    compiled = any(part and part.events.get("compile") for part in (recording, recording.warmup))
    if job.variant.compile and size == min(job.batch_sizes) and not (compiled or failure):
        recording.note("not_compiled", "transformers did not compile this model or quantisation.")
    row = Row("", recording, outputs=workload.outputs(recording), code=str(workload.recipe))
    if recording.runs and recording.warmup and not failure:
        steady_s = statistics.median(each.duration_s for each in recording.runs)
        steady_s *= plan.warmup * len(batches[warmup_part]) / len(batches)
        warm_s = sum(each.duration_s for each in recording.warmup.runs or ())
        row.setup_s = load.wall_s + max(warm_s - steady_s, 0.0)
    return row
