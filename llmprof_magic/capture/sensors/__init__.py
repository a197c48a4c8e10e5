"""The sensors, a file each."""

from llmprof_magic.capture.sensors.base import Sensor
from llmprof_magic.capture.sensors.children import ChildrenSensor
from llmprof_magic.capture.sensors.nvidia import NvidiaSensor
from llmprof_magic.capture.sensors.process import ProcessSensor
from llmprof_magic.capture.sensors.system import SystemSensor
from llmprof_magic.capture.sensors.torch_allocator import TorchSensor

SENSORS: list[type[Sensor]] = [
    ProcessSensor,
    SystemSensor,
    TorchSensor,
    ChildrenSensor,
    NvidiaSensor,
]
