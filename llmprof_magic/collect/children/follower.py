"""The collector of `--children`, which reads the children's journals into this run."""

import importlib
import os
import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from llmprof_magic.collect.children.copies import Answers
from llmprof_magic.collect.children.invitation import Invitation
from llmprof_magic.collect.children.notes import notes_on, python_children
from llmprof_magic.collect.children.report import ChildJournal, Report
from llmprof_magic.collect.collector import Collector
from llmprof_magic.collect.events.recorder import EventRecorder, running
from llmprof_magic.collect.system.identity import this_one
from llmprof_magic.collect.system.processes import is_alive
from llmprof_magic.data.journal import NEW
from llmprof_magic.data.processes import one_for_each
from llmprof_magic.data.recording import NOTHING, Measurements

_EVENTS = ("loading", "audio", "models")
_FACTS_OF_LIBRARIES = ("torch", "transformers", "vllm", "unhooked_engines")


class ChildFollower(Collector):
    """Finished calls and spans go to the event recorder as they come, for the live chart.

    At the end all of them are read again, since a child that ends may revise their times.
    """

    title = "Following child processes"
    _folder: Path | None = None

    def open(self) -> None:
        if not self.context.options.children:
            return
        self._journals: dict[Path, ChildJournal] = {}
        self._answers = Answers()
        self._unfinished = NOTHING
        self._earlier_children = python_children()
        importlib.import_module("llmprof_magic.collect.followed")  # It takes over in a fork.
        folder, pid = Path(tempfile.mkdtemp(prefix="llmprof-children-")).absolute(), os.getpid()
        self.context.changes.push(lambda: _remove(folder, pid))
        salt = int.from_bytes(os.urandom(7), "little")
        invitation = Invitation(folder, pid, self.context.options.keep_text, salt)
        invitation.write()
        invitation.announce(self.context.changes)
        self._folder = folder

    @property
    def _recorder(self) -> EventRecorder | None:
        """There is none unless children are followed and the window has opened."""
        recorders = running() if self._folder else ()
        return next((each for each in recorders if each.context is self.context), None)

    def _reports(self, recorder: EventRecorder) -> list[Report]:
        """Return each child's report, the lowest ranks first."""
        assert self._folder
        for path in sorted(set(self._folder.glob(f"*{NEW}")) - self._journals.keys()):
            self._journals[path] = ChildJournal(path, len(self._journals) + 1)
        reports = [
            Report(journal, part, self.origin, recorder.model_index)
            for journal in self._journals.values()
            if (part := journal.read_on())
        ]
        self.data.processes = [report.process for report in reports]
        ranks = {each.pid: each.rank for each in one_for_each(self.data.processes, this_one())}
        earlier = Counter[tuple[int | None, int | None]]()
        for report in sorted(reports, key=lambda report: report.start_s):
            process = report.process = replace(report.process, rank=ranks[report.process.pid])
            report.job = process.parent, earlier[process.parent, process.rank]
            earlier[process.parent, process.rank] += 1
        return sorted(reports, key=lambda report: report.process.rank or 0)

    def catch_up(self) -> None:
        if not (recorder := self._recorder) or self.context.stopping.is_set():
            return
        self._unfinished = Measurements()
        for report in self._reports(recorder):
            recording, finished = report.recording, report.finished
            calls, spans = report.journal.take_finished()
            marked = (
                self._answers.marked(report.call(call), report.process, report.job)
                for call in calls
            )
            recorder.data.calls += [call for call in marked if not call.copy_of]
            recorder.data.spans += map(report.span, spans)
            if not report.journal.has_ended and is_alive(report.process.pid):
                self._unfinished.calls += map(report.call, recording.calls[finished["calls"] :])
                self._unfinished.spans += map(report.span, recording.spans[finished["spans"] :])

    def snapshot(self) -> tuple[Measurements, Measurements]:
        return self.data, self._unfinished if self._folder else NOTHING

    def stop(self, end_s: float) -> Measurements:
        if not (recorder := self._recorder):
            return self.data
        whole, answers = Measurements(), Answers()
        reports = self._reports(recorder)
        self.data.add_notes(notes_on(reports, self._earlier_children))
        for report in reports:
            recording, has_died = report.recording, report.has_died
            for call in map(report.call, recording.calls):
                if has_died and call.status == "running":
                    call.status = "interrupted"
                call = answers.marked(call, report.process, report.job)
                if call.start_s < end_s:
                    (whole.copies if call.copy_of else whole.calls).append(call)
            whole.spans += [s for s in map(report.span, recording.spans) if s.start_s < end_s]
            whole.passes += map(report.passes, recording.passes)
            for kind in _EVENTS:
                for event in recording.events.get(kind, ()):
                    whole.events.setdefault(kind, []).append(report.event(event))
            if recording.calls or recording.passes:
                facts = {name: recording.environment.get(name) for name in _FACTS_OF_LIBRARIES}
                facts["children_torch_threads"] = recording.environment.get("torch_threads")
                self.data.environment |= {name: fact for name, fact in facts.items() if fact}
        recorder.replace_those_of_children(whole)
        self.data.copies = sorted(whole.copies, key=lambda call: call.start_s)
        return self.data


def _remove(folder: Path, owner: int) -> None:
    """A fork undoes its parent's changes too, but must leave the folder."""
    if os.getpid() == owner:
        for _ in range(2):  # A child may add a file during the first attempt.
            shutil.rmtree(folder, ignore_errors=True)
