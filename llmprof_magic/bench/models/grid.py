"""The rows of a model comparison: every variant of every model, at every batch size."""

import functools
import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace
from datetime import datetime
from queue import SimpleQueue
from typing import Any

from llmprof_magic.analysis.compare.comparison import checked_metric
from llmprof_magic.bench.models.job import GridOptions, Job, ModelOptions, checked_models
from llmprof_magic.bench.models.names import is_gguf, labels_of, title_of
from llmprof_magic.bench.models.process import (
    JobEvent,
    Measured,
    Scored,
    failed,
    run_for_executor,
    run_job,
)
from llmprof_magic.bench.models.scores import Scores
from llmprof_magic.bench.models.variants import Variant
from llmprof_magic.bench.scheduler import turns
from llmprof_magic.collect.sensors import all_metrics
from llmprof_magic.core.clock import Clock
from llmprof_magic.core.threads import uninterrupted, with_cleanup
from llmprof_magic.data.comparison import ComparisonData, Row
from llmprof_magic.data.merge import merge
from llmprof_magic.data.notes import Note
from llmprof_magic.display.progress import Progress, Update
from llmprof_magic.errors import OptionError, describe
from llmprof_magic.options import RepeatOptions, SamplingOptions
from llmprof_magic.workers.parent import Worker


class Grid:
    """The jobs of a model comparison, and their rows. The constructor checks the options."""

    def __init__(
        self,
        models: object,
        given: Mapping[str, Any],
        metric: object = None,
        scores: Scores | None = None,
    ) -> None:
        self._options = ModelOptions.pick(given)
        grid = GridOptions.pick(given)
        self._sampling = SamplingOptions.pick(given)
        self._rounds = grid.processes
        self._metric = checked_metric(metric, all_metrics())
        self._jobs = self._jobs_of(checked_models(models), grid, RepeatOptions.pick(given))
        # A row is identified by its job's number and its batch size.
        keys = list(itertools.product(range(len(self._jobs)), self._options.batch_sizes))
        labels = labels_of([self._jobs[number].variables(size) for number, size in keys])
        if len(labels) == 1:
            labels = [self._sampling.label or labels[0]]
        self._labels = dict(zip(keys, labels, strict=True))
        self.size = len(keys)
        self._total = self.size * self._rounds
        self._measured: dict[tuple[int, int], list[Row]] = {}
        """For each row, what each of its processes measured."""
        self._scores = scores or Scores()
        self._id = uuid.uuid4().hex
        self.worker = Worker()

    def _jobs_of(self, models: list[str], grid: GridOptions, plan: RepeatOptions) -> list[Job]:
        options = self._options
        scored = grid.quality or bool(options.quality_text)
        jobs: list[Job] = []
        named = {**grid.variants} or {"": Variant()}
        suited = {name: variant for name, variant in named.items() if variant.suits_gguf}
        if all(map(is_gguf, models)) and len(suited) < len(named):
            raise OptionError(
                "A variant of a GGUF file takes only attention, torch_threads, model_kwargs and "
                "generate_kwargs. For another precision, give another file."
            )
        for model in models:
            variants = list((suited or {"": Variant()}).items())
            if not is_gguf(model):
                variants = [
                    (name, variant.replace(dtype=dtype))
                    for name, variant in named.items()
                    for dtype in ([variant.dtype] if variant.dtype else options.dtypes)
                ]
            for name, variant in variants:
                job = Job(model, variant, options, plan, self._sampling, options.batch_sizes, name)
                jobs.append(replace(job, scored=scored))
        return jobs

    def _turns(self) -> list[tuple[int, Job]]:
        """Return each process to start. Quality is measured in the first round only."""
        return [
            (number, replace(job, scored=False) if round_number else job)
            for round_number, (number, job) in turns(list(enumerate(self._jobs)), self._rounds)
        ]

    def run(self, progress: Progress, on_row: Callable[[], None] = lambda: None) -> None:
        """Run one process after another, so that none slows the others."""
        start = Clock.monotonic()
        spent_s = 0.0  # On the finished rows.
        labels: list[str] = []  # Of the rows that the current job has yet to measure.

        def handle(number: int, event: JobEvent) -> None:
            nonlocal spent_s
            if not isinstance(event, Update):
                self._keep(number, event)
                on_row()
                del labels[:1]
                spent_s = Clock.monotonic() - start
            elif labels:
                progress.update(self._overall(labels[0] + ", ", event, spent_s))
            else:
                progress.update(Update("measuring quality", self._done / self._total))

        for job in self._scores.begin(self._jobs):
            self._score(job, progress)
        for number, job in self._turns():
            if self.worker.cancelled:
                return
            progress.update(self._overall("loading ", Update(job.model, 0), spent_s))
            labels[:] = [self._labels[number, size] for size in sorted(job.batch_sizes)]
            prepared = self._scores.with_reference(job)
            run_job(self.worker, prepared, functools.partial(handle, number))
        while not self.worker.cancelled and (outdated := self._scores.next_outdated()):
            self._score(outdated, progress)

    def _score(self, job: Job, progress: Progress) -> None:
        progress.update(Update("measuring quality", self._done / self._total))
        self._scores.measure(self.worker, job)

    @property
    def _done(self) -> int:
        return sum(map(len, self._measured.values()))

    def _overall(self, prefix: str, row: Update, spent_s: float) -> Update:
        """Turn a row's progress into the grid's, assuming that all rows take equally long."""
        done = self._done
        total = self._total
        text, share, left_s = row
        each_s = spent_s / done if done else None
        if each_s is None and left_s is not None:  # Go by the pace of the first row so far.
            each_s = left_s / max(1 - share, 0.05)
        if each_s is not None:
            left_s = (each_s if left_s is None else left_s) + each_s * (total - done - 1)
        position = f"row {done + 1} of {total}: " if total > 1 else ""
        return Update(position + prefix + text, (done + share) / total, left_s)

    def run_on(self, executor: Executor, progress: Progress) -> None:
        """Submit all jobs to an executor. A job is held back until its quality reference exists."""
        start = Clock.monotonic()
        # A job with no number is only scored.
        waiting: list[tuple[int | None, Job]] = [(None, j) for j in self._scores.begin(self._jobs)]
        waiting += self._turns()
        trying_as_reference: set[str] = set()  # The models that have such a job running.
        futures: list[Future[list[Measured | Scored]]] = []
        finished: SimpleQueue[tuple[int | None, Job, list[Measured | Scored]]] = SimpleQueue()

        def on_done(number: int | None, job: Job, future: Future[list[Measured | Scored]]) -> None:
            try:
                events = future.result()
            except BaseException as error:
                cause = f"The executor failed ({describe(error)})."
                events = [failed(size, cause, "crashed") for size in job.batch_sizes]
            finished.put((number, job, events))

        def submit_ready() -> None:
            for number, job in waiting[:]:
                if job.scored and not self._scores.has_reference(job):
                    if job.model in trying_as_reference:
                        continue
                    trying_as_reference.add(job.model)
                waiting.remove((number, job))
                sent = replace(job, batch_sizes=()) if number is None else job
                futures.append(executor.submit(run_for_executor, self._scores.with_reference(sent)))
                futures[-1].add_done_callback(functools.partial(on_done, number, job))

        def run_waiting() -> None:
            for _ in range(len(waiting)):
                uninterrupted(submit_ready)  # An interrupt could leave the executor's locks held.
                number, job, events = finished.get()
                for event in events:
                    if number is not None:
                        self._keep(number, event)
                    elif isinstance(event, Scored):
                        self._scores.keep(job, event)
                if job.scored:
                    trying_as_reference.discard(job.model)
                if share := self._done / self._total:
                    left_s = (Clock.monotonic() - start) * (1 - share) / share
                    progress.update(Update(f"{self._done} of {self._total} rows", share, left_s))

        def collect() -> None:
            progress.update(Update(f"0 of {self._total} rows", 0))
            while waiting:
                run_waiting()
                waiting.extend((None, job) for job in iter(self._scores.next_outdated, None))

        with_cleanup(collect, lambda: [future.cancel() for future in futures])

    def _keep(self, number: int, event: Measured | Scored) -> None:
        job = self._jobs[number]
        if isinstance(event, Measured):
            key = number, event.batch_size
            self._measured.setdefault(key, []).append(row_of(job, event, self._labels[key]))
            if event.row.recording.status == "ok":
                self._scores.remember(job)
        else:
            self._scores.keep(job, event)

    def data(self) -> ComparisonData:
        """Return the finished rows, in the order in which they were asked for."""
        title = self._sampling.label or title_of([job.variables(0) for job in self._jobs])
        data = ComparisonData([], title, self._metric, self._options.max_kl)
        setups = [repr((job.model, job.variant)) for job in self._jobs]
        for number, size in self._labels:
            if parts := self._measured.get((number, size)):
                row = pooled(parts, self._id)
                row.quality = self._scores.quality_of(self._jobs[number])
                row.twin_key = f"{self._id}-{setups.index(setups[number])}-{size}"
                data.add(row)
        data.add_notes(self._scores.notes(data.rows))
        data.add_notes(_overlap_notes([row for parts in self._measured.values() for row in parts]))
        return data


def row_of(job: Job, measured: Measured, label: str) -> Row:
    recording = measured.row.recording
    recording.label = label
    variables = job.variables(measured.batch_size, recording.environment.get("dtype"))
    return replace(measured.row, label=label, variables=variables)


def pooled(parts: Sequence[Row], key: str) -> Row:
    """Merge the rows of several processes. Rows that were measured in turns share a `key`."""
    first = next((part for part in parts if part.recording.status != "ok"), parts[0])
    if len(parts) == 1 or first.recording.status != "ok":
        return replace(first)
    recordings = [part.recording for part in parts]
    recording = replace(
        merge(recordings), warmup=recordings[0].warmup, load=recordings[0].load, interleaving=key
    )
    counts = [len(each.runs or ()) for each in recordings]
    return replace(first, recording=recording, runs_by_process=counts)


def _overlap_notes(rows: Sequence[Row]) -> Iterator[Note]:
    started = [row.recording for row in rows if row.recording.started_at]
    for first, second in itertools.permutations(started, 2):
        gap = datetime.fromisoformat(second.started_at) - datetime.fromisoformat(first.started_at)
        host = first.environment.get("host")
        if host == second.environment.get("host") and 0 <= gap.total_seconds() < first.wall_s:
            message = f"Rows ran at the same time on {host}, and may have slowed each other."
            yield Note("rows_overlapped", message)
            return
