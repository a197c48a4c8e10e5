"""Which sensors work on this machine, found by taking a real, short recording."""

from collections.abc import Iterator
from typing import NamedTuple

from llmprof_magic.analysis.notes.run import HOW_TO_ESTIMATE_POWER
from llmprof_magic.collect.gauges import window
from llmprof_magic.collect.session import Session
from llmprof_magic.collect.system import torch_cuda
from llmprof_magic.core.clock import Clock
from llmprof_magic.data.channels import QUANTITIES
from llmprof_magic.data.recording import Gpu, Recording
from llmprof_magic.data.units import printable, show
from llmprof_magic.options import SamplingOptions
from llmprof_magic.render.spec.plots import GREEN, GREY
from llmprof_magic.render.spec.report import Card, Cell, Table

_INDENT = "  "  # Of a GPU's sensors, under the GPU.
_ABOUT_VERIFYING = "To check these readings against independent ones, run `{} --verify`."


class _Status(NamedTuple):
    sensor: str
    working: bool
    detail: str

    @property
    def word(self) -> str:
        return "working" if self.working else "missing"


class Survey(NamedTuple):
    """Each sensor's status, and the notes of the recording that tried them."""

    statuses: list[_Status]
    notes: list[str]

    def __str__(self) -> str:
        width = max(len(each.sensor) for each in self.statuses)
        lines = [f"{each.sensor:<{width}}  {each.word}  {each.detail}" for each in self.statuses]
        lines += [*self.notes, _ABOUT_VERIFYING.format("llmprof doctor")]
        return "\n".join(printable(line.rstrip(), 400) for line in lines)

    def card(self) -> Card:
        rows: list[list[str | Cell]] = [
            [
                each.sensor.replace(_INDENT, "↳ "),
                Cell(each.word, colour=GREEN if each.working else GREY),
                each.detail if each.working else "",
            ]
            for each in self.statuses
        ]
        missing = [each for each in self.statuses if not each.working]
        reasons = (f"{each.sensor.strip()}: {each.detail.strip().rstrip('.')}." for each in missing)
        return Card(
            "Sensors",
            "doctor",
            subtitle=f"{len(rows) - len(missing)} of {len(rows)} work on this machine",
            table_above=Table.of(["Sensor", "Status", "Reading"], rows, words=3),
            findings=list(dict.fromkeys(reasons)),
            notes_below=[*self.notes, _ABOUT_VERIFYING.format("%llmprof_doctor")],
        )


def survey() -> Survey:
    session = Session(SamplingOptions(interval=0.05, reset_peaks=False, functions=False))
    session.run(lambda: Clock.sleep(0.25))
    recording = session.snapshot().recording
    notes = [message for code, message in recording.coded_notes if code != "peak_not_reset"]
    return Survey([*_host(recording), *_gpus(recording), _torch()], notes)


def report() -> str:
    """Return each sensor's status as plain text."""
    return str(survey())


def _status(run: Recording, sensor: str, column: str, detail: str, why_not: str = "") -> _Status:
    """Check that a column has a reading. `detail` may hold {} for the latest one."""
    values = run.readings(column)[1]
    if len(values):
        return _Status(sensor, True, detail.replace("{}", show(column, values[-1])))
    return _Status(sensor, False, why_not or "it gave no reading")


def _why_not(recording: Recording, quantity: str) -> str:
    missing = recording.missing.get(quantity)
    return f"{missing.reason}. {missing.remedy}" if missing else ""


def _host(recording: Recording) -> Iterator[_Status]:
    exact = window.can_reset_ram_mark()
    cores = f"{recording.cpu_limit_cores:g} cores available"
    yield _status(recording, "CPU", "cpu_pct", cores, _why_not(recording, "cpu"))
    yield _status(recording, "Per-core load", "system_cpu_pct", "{} of all cores now")
    ram = f"{{}} now, limit {show('_bytes', recording.ram_limit_bytes)}"
    yield _status(recording, "RAM", "ram_bytes", ram, _why_not(recording, "ram"))
    sampled = "peaks are lower bounds; exact ones need Linux and a writable /proc/self/clear_refs"
    yield _Status("Exact peak RAM", exact, "" if exact else sampled)
    why_not = f"{_why_not(recording, 'cpu_power')} {HOW_TO_ESTIMATE_POWER}."
    yield _status(recording, "CPU power", "cpu_power_w", "{} now", why_not)
    yield _status(recording, "Child processes", "children_cpu_s", "")
    for channel in recording.channels:
        yield _status(recording, channel.label or channel.column, channel.column, "{} now")


def _gpus(recording: Recording) -> Iterator[_Status]:
    if not recording.gpus:
        yield _Status("GPU", False, _why_not(recording, "vram"))
    for gpu in recording.gpus:
        driver = recording.environment.get("nvidia_driver")
        yield _Status(
            f"GPU {gpu.index}", True, f"{gpu.name}, driver {driver}" if driver else gpu.name
        )
        yield from _gpu_sensors(recording, gpu)


def _gpu_sensors(recording: Recording, gpu: Gpu) -> Iterator[_Status]:
    absent = "this card or driver does not report it"
    power = f"{{}} of {show('_w', gpu.power_limit_w)}, {gpu.power_reading}"
    unlisted = (
        "the driver lists no memory for this process: it uses none yet, or this is a container "
        "(try `--pid=host`), Windows or WSL"
    )
    for sensor, column, detail, why_not in (
        (QUANTITIES["vram"], "vram_bytes", f"{{}} of {show('_bytes', gpu.vram_total_bytes)}", ""),
        ("Process VRAM", "vram_process_bytes", "{}", unlisted),
        ("Power", "power_w", power, ""),
        ("Energy counter", "energy_j", "", f"{absent}; energy is integrated from power"),
        ("Utilisation", "util_pct", "{}", ""),
        ("Temperature", "temperature_c", "{}", ""),
        ("Clocks", "sm_clock_mhz", "{}", ""),
        ("Throttling", "throttle_bits", "", ""),
    ):
        yield _status(recording, _INDENT + sensor, gpu.prefix + column, detail, why_not or absent)


def _torch() -> _Status:
    running = torch_cuda.running() is not None
    later = "it appears once your code has put a torch tensor on a CUDA device"
    return _Status("torch allocator", running, "" if running else later)
