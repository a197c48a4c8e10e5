"""The sensors, a file each."""

from llmprof_magic.capture.sensors.amd import AmdSensor
from llmprof_magic.capture.sensors.apple import ApplePowerSensor, MpsSensor
from llmprof_magic.capture.sensors.base import Sensor
from llmprof_magic.capture.sensors.children import ChildrenSensor
from llmprof_magic.capture.sensors.cores import CoresSensor
from llmprof_magic.capture.sensors.nvidia import NvidiaSensor
from llmprof_magic.capture.sensors.process import ProcessSensor
from llmprof_magic.capture.sensors.rapl import RaplSensor
from llmprof_magic.capture.sensors.system_ram import SystemRamSensor
from llmprof_magic.capture.sensors.torch_allocator import TorchSensor

SENSORS: list[type[Sensor]] = [
    ProcessSensor,
    CoresSensor,
    SystemRamSensor,
    TorchSensor,
    ChildrenSensor,
    RaplSensor,
    MpsSensor,
    NvidiaSensor,
    # These two take over where NVML finds no card, so they come after it.
    AmdSensor,
    ApplePowerSensor,
]
