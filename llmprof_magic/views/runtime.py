"""BokehJS and our chart element, packed for the page. Nothing is fetched from anywhere."""

from __future__ import annotations

import base64
import functools
import gzip
import json
from pathlib import Path

from llmprof_magic.views.assets import asset
from llmprof_magic.views.frames import FRAME_VERSION

# A card in an older notebook, whose frames this code cannot draw, stays a picture.
ELEMENT_TAG = f"llmprof-chart-v{FRAME_VERSION}"
SHEET_TAG = f"{ELEMENT_TAG}-sheet"
REPLAY_TAG = f"{ELEMENT_TAG}-replay"


def pack(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


@functools.cache
def runtime() -> dict[str, str]:
    """What `install` in assets/loader.js takes."""
    import bokeh

    from llmprof_magic.views.bokeh_chart import template

    library = Path(bokeh.__file__).parent / "server/static/js/bokeh.min.js"
    elements = "".join(
        asset(name) for name in ("calm.js", "panel.js", "chart.js", "sheet.js", "replay.js")
    )
    code = (
        f"{library.read_text(encoding='utf-8')}\n;"
        f"const template = {json.dumps(template())};\n{elements}return Bokeh;"
    )
    return {"tag": ELEMENT_TAG, "packed": pack(code)}
