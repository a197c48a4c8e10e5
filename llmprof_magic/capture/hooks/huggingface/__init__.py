"""Hooks into transformers: `generate`, bare forward passes and `from_pretrained`."""

from types import ModuleType

from llmprof_magic.capture.hooks.huggingface import forward, generate, loading, models, streamers
from llmprof_magic.capture.hooks.installer import Install
from llmprof_magic.capture.hooks.patches import Patches


def _install_on_models(module: ModuleType, patches: Patches) -> None:
    base = module.PreTrainedModel
    patches.undoing.callback(models.forget_models)
    forward.install(base, patches)
    loading.install(base, patches)
    generate.wrap_overrides_below(base, patches)


INSTALLERS: dict[str, Install] = {
    "transformers.generation.utils": generate.install,
    "transformers.generation.streamers": streamers.install,
    "transformers.modeling_utils": _install_on_models,
    "transformers.models.auto.auto_factory": lambda module, patches: loading.install(
        module._BaseAutoModelClass, patches
    ),
    "torch._dynamo.eval_frame": forward.install_on_compiled,
    "torch._dynamo.callback": forward.step_aside_while_compiling,
}
