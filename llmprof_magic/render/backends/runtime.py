"""The runtime: BokehJS and our custom elements, packed for a page. Nothing is downloaded."""

import base64
import functools
import gzip
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llmprof_magic.render import js
from llmprof_magic.render.charts.frames import FRAME_VERSION

# The version is in the tag, so that a saved card whose frames we cannot draw stays a picture.
ELEMENT_TAG = f"llmprof-chart-v{FRAME_VERSION}"
PANEL_FILE = Path(__file__).parents[1] / "templates/panel.json"


def pack(value: Any) -> str:
    """Return JSON, gzipped and in base64, as js/unpack.js reads it."""
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


@functools.cache
def runtime() -> dict[str, str]:
    """Return the argument of `install` in js/loader.js. This does not import Bokeh."""
    bokeh: Any = find_spec("bokeh")
    library = Path(bokeh.origin).parent / "server/static/js/bokeh.min.js"
    parts = {
        "library": library.read_text(encoding="utf-8"),
        "template": json.loads(PANEL_FILE.read_bytes()),
        "main": js.url("main.js"),
    }
    return {"tag": ELEMENT_TAG, "packed": pack(parts)}
