"""The safetensors format, single or sharded."""

from .recorder import SafetensorsRecorder as SafetensorsRecorder
