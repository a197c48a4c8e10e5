"""The rows of a model comparison: every model, in every dtype, at every batch size."""

from __future__ import annotations

import itertools
import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, as_completed
from dataclasses import replace
from datetime import datetime
from typing import Any, cast

from llmprof_magic.analysis.contrast import checked_metric
from llmprof_magic.bench.models import job as checks
from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.process import Measured, Runner, failed, run_whole
from llmprof_magic.bench.plan import Plan
from llmprof_magic.capture import settings
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.recording import storage
from llmprof_magic.recording.inference import Model
from llmprof_magic.recording.lineup import Lineup
from llmprof_magic.recording.model import Recording
from llmprof_magic.views.progress import Progress, Update


class Grid:
    """Making one checks the options of `compare_models`, and runs nothing."""

    def __init__(
        self,
        models: object,
        *,
        plan: Plan,
        prompts: object = None,
        batch_sizes: object = 1,
        dtypes: object = "auto",
        max_new_tokens: object = checks.USUAL_NEW_TOKENS,
        device: object = "auto",
        task: str = "generate",
        chat: bool = False,
        model_kwargs: object = None,
        generate_kwargs: object = None,
        metric: object = None,
        **sampling: Any,
    ) -> None:
        if task not in checks.TASKS:
            raise OptionError(f"The task is generate or forward, not {task!r}.")
        self._models = [checks.checked_model(model) for model in checks.several("models", models)]
        self._dtypes = [*dict.fromkeys(map(checks.checked_dtype, checks.several("dtypes", dtypes)))]
        self._sizes = checks.checked_batch_sizes(batch_sizes)
        # A worker is killed on purpose at a cancel, and its crash is reported in its row.
        self._settings = replace(settings.checked(**sampling), journal=False)
        self._metric = checked_metric(metric)
        shared: dict[str, Any] = {
            "prompts": checks.checked_prompts(prompts),
            "max_new_tokens": settings.checked_count("max_new_tokens", max_new_tokens),
            "device": checks.checked_device(device),
            "model_kwargs": checks.checked_kwargs("model_kwargs", model_kwargs),
            "generate_kwargs": checks.checked_kwargs("generate_kwargs", generate_kwargs),
        }
        shared |= {"task": task, "chat": bool(chat), "plan": plan, "settings": self._settings}
        self._jobs = [
            Job(model, dtype, self._sizes, **shared)
            for model, dtype in itertools.product(self._models, self._dtypes)
        ]
        try:
            pickle.dumps(self._jobs[0])
        except Exception as error:
            raise OptionError(
                f"An option cannot go to another process ({describe(error)})."
            ) from None
        self.size = len(self._jobs) * len(self._sizes)
        self.measured: dict[tuple[int, int], Measured] = {}
        """By the job's number and the batch size's."""
        self._runner = Runner()

    def cancel(self) -> None:
        self._runner.cancel()

    def run(self, progress: Progress, on_row: Callable[[], None] = lambda: None) -> None:
        """One process after another, so that none slows the others."""
        start = row_start = time.monotonic()
        for number, job in enumerate(self._jobs):
            if self._runner.cancelled:
                return
            self._say(progress, f"loading {job.model}", 0, None, row_start - start)
            sizes = iter(sorted(job.batch_sizes))
            label = self._label(job, next(sizes))
            for event in self._runner.events(job):
                if isinstance(event, Update):
                    self._say(progress, f"{label}, {event.text}", *event[1:], row_start - start)
                else:
                    self._keep(number, event)
                    on_row()
                    label, row_start = self._label(job, next(sizes, 0)), time.monotonic()

    def _say(
        self, progress: Progress, text: str, share: float, left_s: float | None, spent_s: float
    ) -> None:
        """The rows to come are taken to last as long as those that have finished."""
        done = len(self.measured)
        each_s = spent_s / done if done else left_s and left_s / max(1 - share, 0.05)
        if each_s is not None:
            left_s = (each_s if left_s is None else left_s) + each_s * (self.size - done - 1)
        text = f"row {done + 1} of {self.size}: {text}" if self.size > 1 else text
        progress.say(Update(text, (done + share) / self.size, left_s))

    def run_on(self, executor: Executor, progress: Progress) -> None:
        futures = {executor.submit(run_whole, job): n for n, job in enumerate(self._jobs)}
        start = time.monotonic()
        try:
            progress.say(Update(f"0 of {self.size} rows", 0))
            for future in as_completed(futures):
                try:
                    rows = [
                        Measured(size, cast(Recording, storage.from_document(document)))
                        for size, document in future.result()
                    ]
                except Exception as error:
                    cause = f"The executor failed ({describe(error)})."
                    rows = [failed(size, cause, "crashed") for size in self._sizes]
                for row in rows:
                    self._keep(futures[future], row)
                share = len(self.measured) / self.size
                left_s = (time.monotonic() - start) * (1 - share) / share
                progress.say(Update(f"{len(self.measured)} of {self.size} rows", share, left_s))
        finally:
            for future in futures:
                future.cancel()

    def _keep(self, number: int, row: Measured) -> None:
        row.recording.label = self._label(self._jobs[number], row.batch_size)
        if self.size == 1 and self._settings.label:
            row.recording.label = self._settings.label
        self.measured[number, self._sizes.index(row.batch_size)] = row

    def _label(self, job: Job, size: int) -> str:
        """What sets the row apart from the others."""
        names = {model: Model(model).short_name.rpartition("/")[2] for model in self._models}
        name = names[job.model] if len(set(names.values())) == len(names) else job.model
        parts = [name] if len(self._models) > 1 or self.size == 1 else []
        parts += [job.dtype] * (len(self._dtypes) > 1) + [f"batch={size}"] * (len(self._sizes) > 1)
        return ", ".join(parts)

    def lineup(self) -> Lineup:
        """The finished rows, in the order in which they were asked for."""
        title = Model(self._models[0]).short_name if len(self._models) == 1 else "Models"
        lineup = Lineup([], self._settings.label or title, self._metric)
        for (number, _), (size, recording, _) in sorted(self.measured.items()):
            job = self._jobs[number]
            dtype = recording.environment.get("dtype") or job.dtype
            variables = {"model": job.model, "dtype": dtype, "batch_size": size}
            lineup.add(recording.label, recording, variables)
        notes = (note for row in lineup.rows for note in row.recording.notes if "truncated" in note)
        lineup.notes += [*dict.fromkeys(notes), *_crowding(lineup)]
        return lineup


def _crowding(lineup: Lineup) -> Iterator[str]:
    started = [row.recording for row in lineup.rows if row.recording.started_at]
    for first, second in itertools.permutations(started, 2):
        gap = datetime.fromisoformat(second.started_at) - datetime.fromisoformat(first.started_at)
        host = first.environment.get("host")
        if host == second.environment.get("host") and 0 <= gap.total_seconds() < first.wall_s:
            yield f"Rows ran at the same time on {host}, and may have slowed each other."
            return
