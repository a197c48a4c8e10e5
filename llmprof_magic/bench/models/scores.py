"""The quality of each job, and the one reference that the jobs of a model are scored against."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmprof_magic.bench.models.job import Job
from llmprof_magic.bench.models.names import UNCHANGED, title_of
from llmprof_magic.bench.models.process import JobEvent, Scored, run_job
from llmprof_magic.bench.models.quality import Reference
from llmprof_magic.bench.models.variants import QUANTISING_ARGUMENTS
from llmprof_magic.data.comparison import Quality, Row
from llmprof_magic.data.notes import Note
from llmprof_magic.workers.parent import Worker

NOT_SCORED = "it has not been measured."
_REPLACED = "its reference proved less faithful than another row, and it was not scored again."
_QUANTISED_REFERENCE = (
    "The call's model_kwargs quantise the reference too, so the KL divergence leaves out what "
    "quantising loses. To measure that loss, move them into a variant."
)
_MODEL_FILES = (".safetensors", ".bin", ".gguf", ".model", "config.json", "tokenizer.json")


@dataclass
class _Score:
    job: Job
    qualities: list[Quality] = field(default_factory=list)
    """Each quality that it has been given, the latest last."""
    awaits_reference: bool = False

    def is_of(self, row: Row) -> bool:
        return any(row.quality is quality for quality in self.qualities)


@dataclass
class _Model:
    """What is known of one model's quality."""

    files: list[tuple[str, int]]
    """The names and modification times of its files, if it is local."""
    reference: Reference | None = None
    source: Job | None = None
    """The job that gave the reference."""
    earlier: Job | None = None
    """Its first job that ran unaltered and unscored. A later run may need it as the reference."""
    unchanged: Job | None = None
    """The job that comes first and is unaltered. It can be picked even without a score."""
    scores: list[_Score] = field(default_factory=list)


class Scores:
    """A model's reference is its first sound set-up, until another proves more faithful.

    A workbench keeps one of these, so that the rows of all its runs share their references.
    """

    def __init__(self) -> None:
        self._models: dict[str, _Model] = {}

    def begin(self, jobs: Sequence[Job]) -> list[Job]:
        """Get ready for a run. Return the jobs to score first, so that each has a reference."""
        first = []
        for name in dict.fromkeys(job.model for job in jobs):
            files = _files_of(name)
            if name not in self._models or self._models[name].files != files:
                self._models[name] = _Model(files)  # The old scores are of other weights.
            model = self._models[name]
            own = [job for job in jobs if job.model == name and job.scored]
            if not own or model.reference:
                continue
            if model.earlier and model.earlier.variant != own[0].variant:
                first.append(
                    replace(own[0], variant=model.earlier.variant, name=model.earlier.name)
                )
            elif all(job.variant.is_altered for job in own):
                first.append(replace(own[0], variant=own[0].variant.unaltered(), name=UNCHANGED))
            elif not own[0].variant.is_altered:
                model.unchanged = own[0]
        return first

    def has_reference(self, job: Job) -> bool:
        return self._models[job.model].reference is not None

    def with_reference(self, job: Job) -> Job:
        return replace(job, reference=self._models[job.model].reference) if job.scored else job

    def remember(self, job: Job) -> None:
        """Take note of a job that has given a row."""
        model = self._models[job.model]
        if not (model.earlier or job.scored or job.variant.is_altered):
            model.earlier = job

    def measure(self, worker: Worker, job: Job) -> None:
        """Load a job's model only to score it."""

        def handle(event: JobEvent) -> None:
            if isinstance(event, Scored):
                self.keep(job, event)

        run_job(worker, self.with_reference(replace(job, batch_sizes=())), handle)

    def keep(self, job: Job, scored: Scored) -> None:
        model = self._models[job.model]
        if not (score := self._score_of(job)):
            model.scores.append(score := _Score(job))
        found = scored.quality
        is_broken = scored.awaits_reference or not found.finite
        if job is model.unchanged and found.kl_divergence is None and not is_broken:
            found = replace(found, is_reference=True)
        score.qualities.append(found)
        score.awaits_reference = scored.awaits_reference
        key = model.reference.key if model.reference else None
        # Under an executor, another job may have replaced the same reference in the meantime.
        if scored.reference and scored.reference.replaces == key:
            model.reference, model.source, key = scored.reference, job, scored.reference.key
        for each in model.scores:
            latest = each.qualities[-1]
            if latest.reference not in (None, key):
                bits, text = latest.bits_per_byte, latest.text
                each.qualities.append(Quality(bits_per_byte=bits, failure=_REPLACED, text=text))
                each.awaits_reference = True

    def _score_of(self, job: Job) -> _Score | None:
        return next((score for score in self._models[job.model].scores if score.job is job), None)

    def quality_of(self, job: Job) -> Quality | None:
        if score := self._score_of(job):
            return score.qualities[-1]
        is_unchanged = job is self._models[job.model].unchanged
        return Quality(is_unchanged, failure=NOT_SCORED) if job.scored else None

    def next_outdated(self) -> Job | None:
        """Return, only once, a job that has yet to be scored against its model's reference."""
        for model in self._models.values():
            for score in model.scores:
                if model.reference and score.awaits_reference:
                    score.awaits_reference = False
                    return score.job
        return None

    def refreshed(self, row: Row) -> Row:
        """Return a row with the latest quality of its job."""
        model = self._models.get(str(row.variables["model"]))
        for score in model.scores if model else ():
            if score.is_of(row):
                return replace(row, quality=score.qualities[-1])
        return row

    def keep_only(self, rows: Sequence[Row]) -> None:
        """Forget the scores of the other rows, and all about a model that has no row left."""
        names = {row.variables["model"] for row in rows}
        self._models = {name: model for name, model in self._models.items() if name in names}
        for model in self._models.values():
            model.scores = [score for score in model.scores if any(map(score.is_of, rows))]

    def notes(self, rows: Sequence[Row]) -> Iterator[Note]:
        """Say what a model's reference is, unless it is its first scored row and unquantised."""
        for name, model in self._models.items():
            own = [row for row in rows if row.quality and row.variables["model"] == name]
            if own and (message := _on_reference(model, own)):
                yield Note("quality_reference", message)
            if own and model.source and QUANTISING_ARGUMENTS & set(model.source.model_kwargs):
                yield Note("quality_reference", _QUANTISED_REFERENCE)


def _on_reference(model: _Model, rows: list[Row]) -> str | None:
    title = title_of([rows[0].variables])
    if not (model.reference and model.source):
        unseen = (score for score in model.scores if not any(map(score.is_of, rows)))
        cause = next((score.qualities[-1].failure for score in unseen), None)
        is_needed = any(row.recording.status == "ok" for row in rows)
        return f"The unchanged {title} gave no reference: {cause}" if cause and is_needed else None
    key = model.reference.key
    # Rows with another reference are from before the model's files changed.
    rows = [row for row in rows if row.quality and row.quality.reference in (None, key)]
    sources = [score for score in model.scores if score.job is model.source]
    source = next((row for row in rows for score in sources if score.is_of(row)), None)
    if rows and source is None:
        parts = (model.source.name, model.source.variant.dtype)
        set_up = ", ".join(part for part in parts if part and part != "auto")
        return (
            f"Quality is measured against {title} ({set_up or UNCHANGED}), which has no scored row."
        )
    if source and source is not rows[0]:
        return (
            f"Quality is measured against {source.label}, since {rows[0].label} could not be "
            "scored, or is less faithful to the checkpoint."
        )
    return None


def _files_of(model: str) -> list[tuple[str, int]]:
    path = Path(model)
    with contextlib.suppress(OSError):  # It is a hub id.
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        kept = (file for file in files if file.name.endswith(_MODEL_FILES))
        return [(file.name, file.stat().st_mtime_ns) for file in kept]
    return []
