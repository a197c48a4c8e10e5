"""The rows of a model comparison: every model, in every dtype, at every batch size."""

import itertools
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, as_completed
from datetime import datetime
from typing import Any, cast

from llmprof_magic.analysis.compare import checked_metric
from llmprof_magic.bench.models.job import Job, ModelOptions, checked_models
from llmprof_magic.bench.models.process import JobRunner, Measured, failed, run_whole
from llmprof_magic.collect.sensors import all_metrics
from llmprof_magic.data import storage
from llmprof_magic.data.comparison import ComparisonData
from llmprof_magic.data.model_info import Model
from llmprof_magic.data.notes import Note
from llmprof_magic.data.recording import Recording
from llmprof_magic.display.progress import Progress, Update
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.options import RepeatOptions, SamplingOptions


class Grid:
    """The jobs of a model comparison, and their rows. Making one checks the options."""

    def __init__(self, models: object, given: Mapping[str, Any], metric: object = None) -> None:
        self._models = checked_models(models)
        options, plan = ModelOptions.pick(given), RepeatOptions.pick(given)
        self._dtypes, self._sizes = options.dtypes, options.batch_sizes
        self._sampling = SamplingOptions.pick(given)
        self._metric = checked_metric(metric, all_metrics())
        self._jobs = [
            Job(model, dtype, options, plan, self._sampling)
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
        """The finished rows, by the job's number and the batch size's."""
        self._runner = JobRunner()

    def cancel(self) -> None:
        self._runner.cancel()

    def run(self, progress: Progress, on_row: Callable[[], None] = lambda: None) -> None:
        """Run one process after another, so that none slows the others."""
        start = row_start = time.monotonic()
        for number, job in enumerate(self._jobs):
            if self._runner.cancelled:
                return
            self._report(progress, f"loading {job.model}", 0, None, row_start - start)
            sizes = iter(sorted(self._sizes))
            label = self._label(job, next(sizes))
            for event in self._runner.events(job):
                if isinstance(event, Update):
                    self._report(progress, f"{label}, {event.text}", *event[1:], row_start - start)
                else:
                    self._keep(number, event)
                    on_row()
                    label, row_start = self._label(job, next(sizes, 0)), time.monotonic()

    def _report(
        self, progress: Progress, text: str, share: float, left_s: float | None, spent_s: float
    ) -> None:
        """Report progress. The rows to come are taken to last as long as the finished ones."""
        done = len(self.measured)
        each_s = spent_s / done if done else left_s and left_s / max(1 - share, 0.05)
        if each_s is not None:
            left_s = (each_s if left_s is None else left_s) + each_s * (self.size - done - 1)
        text = f"row {done + 1} of {self.size}: {text}" if self.size > 1 else text
        progress.update(Update(text, (done + share) / self.size, left_s))

    def run_on(self, executor: Executor, progress: Progress) -> None:
        futures = {executor.submit(run_whole, job): n for n, job in enumerate(self._jobs)}
        start = time.monotonic()
        try:
            progress.update(Update(f"0 of {self.size} rows", 0))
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
                progress.update(Update(f"{len(self.measured)} of {self.size} rows", share, left_s))
        finally:
            for future in futures:
                future.cancel()

    def _keep(self, number: int, row: Measured) -> None:
        row.recording.label = self._label(self._jobs[number], row.batch_size)
        if self.size == 1 and self._sampling.label:
            row.recording.label = self._sampling.label
        self.measured[number, self._sizes.index(row.batch_size)] = row

    def _label(self, job: Job, size: int) -> str:
        """Return what sets the row apart from the others."""
        names = {model: Model(model).short_name.rpartition("/")[2] for model in self._models}
        name = names[job.model] if len(set(names.values())) == len(names) else job.model
        parts = [name] if len(self._models) > 1 or self.size == 1 else []
        parts += [job.dtype] if len(self._dtypes) > 1 else []
        parts += [f"batch={size}"] if len(self._sizes) > 1 else []
        return ", ".join(parts)

    def data(self) -> ComparisonData:
        """Return the finished rows, in the order in which they were asked for."""
        title = Model(self._models[0]).short_name if len(self._models) == 1 else "Models"
        data = ComparisonData([], self._sampling.label or title, self._metric)
        for (number, _), (size, recording, _) in sorted(self.measured.items()):
            job = self._jobs[number]
            dtype = recording.environment.get("dtype") or job.dtype
            variables = {"model": job.model, "dtype": dtype, "batch_size": size}
            data.add(recording.label, recording, variables)
            data.add_notes(n for n in recording.coded_notes if n.code == "prompts_truncated")
        data.add_notes(_crowding(data))
        return data


def _crowding(data: ComparisonData) -> Iterator[Note]:
    started = [row.recording for row in data.rows if row.recording.started_at]
    for first, second in itertools.permutations(started, 2):
        gap = datetime.fromisoformat(second.started_at) - datetime.fromisoformat(first.started_at)
        host = first.environment.get("host")
        if host == second.environment.get("host") and 0 <= gap.total_seconds() < first.wall_s:
            message = f"Rows ran at the same time on {host}, and may have slowed each other."
            yield Note("rows_overlapped", message)
            return
