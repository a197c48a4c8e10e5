"""NVIDIA GPUs, through NVML."""

from llmprof_magic.capture.sensors.nvidia.sensor import NvidiaSensor

__all__ = ["NvidiaSensor"]
