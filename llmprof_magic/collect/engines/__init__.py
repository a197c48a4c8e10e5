"""Hooks into the libraries that run models. They are in place only while a profile runs."""

from llmprof_magic.collect.collector import Collector
from llmprof_magic.collect.engines import (
    api_clients,
    ctranslate2,
    llama_cpp,
    ollama,
    onnx_genai,
    transformers,
    vllm,
)
from llmprof_magic.collect.engines.installer import Hooks, Installer
from llmprof_magic.data.recording import Measurements

# An engine is added here. docs/extending.md has an example.
ENGINES: list[Hooks] = [
    transformers.HOOKS,
    api_clients.HOOKS,
    ollama.HOOKS,
    llama_cpp.HOOKS,
    ctranslate2.HOOKS,
    onnx_genai.HOOKS,
    vllm.HOOKS,
]
_installer = Installer(ENGINES)


class EngineHooks(Collector):
    """Keeps the hooks in for a run. They report to the event recorder, and this their problems."""

    title = "Hooking the engines"

    def open(self) -> None:
        _installer.acquire(self)

    def stop(self, end_s: float) -> Measurements:
        for problem in _installer.problems():
            self.data.note("hook_missing", problem)
        return self.data

    def close(self) -> None:
        _installer.release(self)
