"""The program of a fresh process: it loads one model, and measures it at each batch size.

It reads a pickled job from its standard input, and writes a line of JSON for each event.
"""

from __future__ import annotations

import json
import os
import pickle
import sys
import threading
from typing import TYPE_CHECKING, Any

from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.runner import TrialRunner, free_memory
from llmprof_magic.bench.trial import Trial
from llmprof_magic.data import storage
from llmprof_magic.data.recording import Recording
from llmprof_magic.display.progress import Progress, Update
from llmprof_magic.errors import LLMProfError, OptionError, describe
from llmprof_magic.options import RepeatOptions

if TYPE_CHECKING:
    from llmprof_magic.bench.models.workload import Workload

_MOST_TEXTS = 5


class _Parent(Progress):
    """The process that started this one, at the other end of the standard streams."""

    def __init__(self) -> None:
        # Whatever a library prints goes to the log, and not among the events.
        self._events = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._go = threading.Semaphore(0)

    def listen(self) -> None:
        def until_it_has_gone() -> None:
            while os.read(0, 1):
                self._go.release()
            os._exit(1)

        threading.Thread(target=until_it_has_gone, daemon=True).start()

    def send(self, **event: Any) -> None:
        print(json.dumps(event), file=self._events, flush=True)

    def update(self, update: Update) -> None:
        self.send(update=update)

    def hand_over(self, size: int, recording: Recording, texts: list[str]) -> None:
        """Send a row, and wait while the parent shows it, so that drawing slows no run."""
        self.send(size=size, row=storage.to_document(recording), texts=texts)
        self._go.acquire()


def main() -> None:
    parent = _Parent()
    try:
        job = pickle.load(sys.stdin.buffer)
        parent.listen()
        _work(job, parent)
    except ImportError as error:
        hint = (
            " Install torch and transformers, or llmprof-magic[models]."
            if error.name in ("torch", "transformers", "huggingface_hub")
            else ""
        )
        parent.send(failure=f"{describe(error)}.{hint}", refusal=bool(hint))
    except LLMProfError as error:
        parent.send(failure=str(error), refusal=isinstance(error, OptionError))
    except Exception as error:
        parent.send(failure=f"Loading failed ({describe(error)}).", refusal=False)


def _work(job: Job, parent: _Parent) -> None:
    import torch

    from llmprof_magic.bench.models import loading
    from llmprof_magic.bench.models.workload import Workload

    tokenizer, load = loading.prepare(job, loading.device_for(job))
    loaded: list[Any] = []
    # With no journal: a worker is killed on purpose at a cancel, and a crash is told in its row.
    loader = Trial(lambda: loaded.append(load()), job.sampling, RepeatOptions())
    loader.run_block()
    workload = Workload(job, loaded[0], tokenizer)
    # Smallest first, since an allocator keeps some of what a larger batch has used.
    for size in sorted(job.options.batch_sizes):
        torch.manual_seed(0)
        recording, texts = _measure(job, workload, size, parent)
        recording.load = loader.recording()
        recording.add_notes(workload.notes)
        free_memory()
        parent.hand_over(size, recording, texts)


def _measure(
    job: Job, workload: Workload, size: int, parent: _Parent
) -> tuple[Recording, list[str]]:
    batches: list[dict[str, Any]] = []

    def run() -> None:
        workload.run(batches[:1] if trial.warmups < job.plan.warmup else batches)

    trial = Trial(run, job.sampling.replace(label=None), job.plan)
    failure = None
    try:
        batches += workload.batches(size)
        TrialRunner(parent).run(trial)
    except Exception as error:
        failure = describe(error)
    recording = trial.recording() if trial.started else Recording("", "", "error", 0.0, runs=[])
    recording.error = failure
    requests = [request for call in recording.calls[:_MOST_TEXTS] for request in call.requests]
    # Threads finish in any order, so only their first text is known to be the first prompt's.
    count = min(len(job.options.prompts), _MOST_TEXTS) if job.plan.threads == 1 else 1
    return recording, [workload.text_of(list(r.token_ids)) for r in requests[:count] if r.token_ids]
