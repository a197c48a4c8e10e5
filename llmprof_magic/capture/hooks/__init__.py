"""Hooks into the libraries that run models. They are in place only while a profile runs."""

from llmprof_magic.capture.hooks import huggingface, openai_client
from llmprof_magic.capture.hooks.installer import Installer

# By the name of a module, what to patch once the user's code has imported it.
HOOKS = Installer(huggingface.INSTALLERS | openai_client.INSTALLERS)
