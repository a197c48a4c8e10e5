"""Notes on how far the hardware's figures can be trusted, and on why some are unknown."""

from collections.abc import Iterator

from llmprof_magic.analysis.metrics.gpu import GpuReadings
from llmprof_magic.analysis.run.analysis import Analysis
from llmprof_magic.data.channels import MIN_COUNTER_INTERVAL_S
from llmprof_magic.data.notes import Note
from llmprof_magic.data.units import listed, show

_MAX_ENERGY_MISMATCH = 0.25  # Between the energy counter and the integrated power.


def gpu_caveats(analysis: Analysis) -> Iterator[Note]:
    gpus = analysis.counted_gpus
    if gpus and analysis.cards.are_idle:
        message = f"The model did not run on {_names(gpus)}, so the GPU figures are not its own."
        yield Note("gpus_unused", message)
    elif len(gpus) < len(analysis.gpus):
        why = "which this run used" if analysis.cards.used else "where our processes hold memory"
        yield Note("gpus_unused", f"GPU totals cover {_names(gpus)}, {why}.")
    if averaged := [each for each in gpus if each.gpu.power_reading == "averaged"]:
        message = f"The driver may average the power of {_names(averaged)} over 1 s, hiding bursts."
        yield Note("power_averaged", message)
    if unknown := [gpu for gpu in gpus if gpu.power and gpu.energy.method is None]:
        yield Note(
            "no_gpu_energy_j", f"Energy is unknown: {_names(unknown)} gave too few readings."
        )
    elif integrated := [gpu for gpu in gpus if gpu.energy.method == "integrated"]:
        message = f"Energy is integrated from power: no usable counter on {_names(integrated)}."
        if analysis.recording.wall_s < MIN_COUNTER_INTERVAL_S:
            message = "The run took under a second, so GPU energy and utilisation are rough."
        yield Note("energy_integrated", message)
    for gpu in gpus:
        counted_j, integrated_j = gpu.energy
        if counted_j and integrated_j and abs(integrated_j / counted_j - 1) > _MAX_ENERGY_MISMATCH:
            yield Note(
                "energy_disagrees",
                f"The energy counter of {_names([gpu])} gives {show('_j', counted_j)}, which is "
                f"reported; its power readings add up to {show('_j', integrated_j)}.",
            )
        share, reasons = gpu.throttling()
        if reasons:
            when = f"in {show('_pct', share)} of readings"
            yield Note("throttled", f"{_names([gpu])} was throttled ({listed(reasons)}) {when}.")


def hardware_unknowns(analysis: Analysis) -> Iterator[Note]:
    """Yield why metrics that the card leaves out are None. The code is "no_" and their key."""
    summary = analysis.summary
    gpus = analysis.counted_gpus
    if gpus and summary["vram_process_peak_bytes"] is None:
        yield Note(
            "no_vram_process_peak_bytes",
            "Process VRAM is unknown: the driver lists no memory for our processes. They used "
            "none, or this is a container, Windows or WSL.",
        )
    if any(each.power and not each.gpu.power_limit_w for each in gpus):
        yield Note("no_power_limit_w", "The driver reports no power limit.")
    if any(gpu.util for gpu in gpus) and summary["gpu_util_mean_pct"] is None:
        yield Note("no_gpu_util_mean_pct", "Mean GPU utilisation is unknown: too few readings.")
    if "gpu_util_mean_pct" in analysis.rough_keys:
        message = "GPU utilisation is rough for a short run, as the driver lags by up to a second."
        yield Note("use_rough", message)
    if summary["gpu_energy_j"] and summary["gpu_idle_power_w"] is None:
        message = "The GPU was never idle. To get the energy above idle, begin with a short sleep."
        yield Note("no_gpu_energy_above_idle_j", message)
    if summary["torch_peak_bytes"] is None:
        yield Note("no_torch_peak_bytes", "torch held no CUDA memory in this process.")
    if summary["children_ram_peak_bytes"] is None:
        yield Note("no_children_ram_peak_bytes", "No child process's memory was seen.")
    if summary["cpu_energy_j"]:
        message = "CPU energy covers whole sockets and their DRAM, so it includes other processes."
        yield Note("energy_of_sockets", message)


def roughness(analysis: Analysis) -> Iterator[Note]:
    rough = analysis.rough_keys
    brief = [r["name"] for r in analysis.phase_rows if r["gpu_energy_j"] and r["energy_rough"]]
    brief += ["a token"] * ("gpu_energy_per_token_j" in rough)
    brief += ["the run"] * ("gpu_energy_j" in rough)
    if brief:
        measured = all(each.gpu.responses for each in analysis.counted_gpus)
        basis = "a default; `%llmprof_doctor --verify` measures it"
        if measured:
            basis = "as measured on this card"
        yield Note(
            "energy_rough",
            f"The GPU energy of {listed(brief)} is rough (≈): the sensor needs intervals of "
            f"at least {show('_s', analysis.gpu_totals.shortest_s)} ({basis}).",
        )


def _names(gpus: list[GpuReadings]) -> str:
    return "GPU " + listed([str(each.gpu.index) for each in gpus])
