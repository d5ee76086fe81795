"""DeepSpeed's documented names that the rest of the package uses as they are."""

from deepspeed import DeepSpeedEngine as DeepSpeedEngine
from deepspeed.monitor.monitor import MonitorMaster as MonitorMaster
from deepspeed.pipe import LayerSpec as LayerSpec
from deepspeed.pipe import PipelineModule as PipelineModule
from deepspeed.pipe import TiedLayerSpec as TiedLayerSpec
from deepspeed.runtime.pipe import ProcessTopology as ProcessTopology
