"""This machine as the target of an estimate. It is read from the sensors, which start no CUDA."""

from typing import NamedTuple

from llmprof_magic.analysis.estimate.recorded import device_of
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.collect.session import Session
from llmprof_magic.collect.system import torch_cuda
from llmprof_magic.data.devices import Device
from llmprof_magic.data.recording import Recording
from llmprof_magic.data.units import GIB, counted, listed, show
from llmprof_magic.errors import OptionError
from llmprof_magic.options import SamplingOptions


class Machine(NamedTuple):
    device: Device
    room_bytes: tuple[int, ...]
    notes: tuple[str, ...] = ()


def this_machine(cards: int) -> Machine:
    """Return its first cards, or else its CPU, with the memory that other processes leave."""
    recordings: list[Recording] = []
    options = SamplingOptions(reset_peaks=False)
    Session(options, only_sensors=True, on_stop=recordings.append).run(lambda: None)
    recording = recordings[0]
    gpus = [each for each in Analysis(recording).gpus if each.gpu.vram_total_bytes]
    if cards > max(len(gpus), 1):
        found = counted(len(gpus), "GPU")
        raise OptionError(f'This machine has {found}, not {cards}. Name a card, as in `gpu="T4"`.')
    if not gpus:
        limit = recording.ram_limit_bytes or 0
        return Machine(Device("this CPU", limit), (limit - (recording.others_ram_bytes or 0),))
    names = list(dict.fromkeys(each.gpu.name for each in gpus[:cards]))
    if names[1:]:
        raise OptionError(
            "An estimate splits a model only over cards of one kind, and this machine has "
            f'{listed(names)}. Name one, as in `gpu="{names[0]}"`.'
        )
    in_torch = {f"cuda:{i}": each.reserved_bytes for i, each in torch_cuda.allocators().items()}
    rooms, held = [], 0
    for each in gpus[:cards]:
        gpu = each.gpu
        ours = round(each.process_vram.peak() or in_torch.get(gpu.torch_device or "", 0))
        others = max(round(each.vram.peak() or 0) - ours, 0)
        rooms.append((gpu.vram_total_bytes or 0) - gpu.vram_reserved_bytes - others)
        held += ours
    note = (
        f"This process already holds {show('_bytes', held)} of VRAM, which is counted as "
        "available. `%llmprof_memory` says what holds it."
    )
    notes = [note] if held > GIB else []
    if len(gpus) > cards:
        chosen = listed([each.gpu.title for each in gpus[:cards]])
        notes.append(f"Of this machine's {len(gpus)} GPUs, this is for {chosen}.")
    return Machine(device_of(gpus[0].gpu), tuple(rooms), tuple(notes))
