"""The hooks that gather a load's evidence from HTTP libraries and thread pools."""

from llmprof_magic.collect.events.evidence import watch_bodies

__all__ = ["watch_bodies"]
