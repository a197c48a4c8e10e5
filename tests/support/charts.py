"""Using a chart with the mouse, and judging it by its pixels."""

import io
import time

import numpy as np
from PIL import Image


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def pixels(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB"), dtype=int)


def drawn(element):
    """Its pixels once they have settled, with the pointer away."""
    box = element.bounding_box()
    element.page.mouse.move(box["x"] - 3, box["y"] + 3)  # A frame sees no jump out of it.
    before = pixels(element)
    while not alike(before, before := pixels(element)):
        time.sleep(0.1)
    return before


def alike(first, second):
    return first.shape == second.shape and (abs(first - second).max(axis=2) > 40).mean() < 1e-4


def contrast(element):
    """WCAG's ratio between the commonest colour, the background, and the ink furthest from it."""
    shares = pixels(element).reshape(-1, 3) / 255
    linear = np.where(shares <= 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4)
    light = linear @ [0.2126, 0.7152, 0.0722] + 0.05
    return max(light.max() / np.median(light), np.median(light) / light.min())


def point_in(panel, share):
    """A point in the lower part of a panel's axes, `share` of the way across it."""
    panel.scroll_into_view_if_needed()
    box = panel.bounding_box()
    lowest = panel.evaluate("(panel) => !panel.nextElementSibling")
    return box["x"] + share * box["width"], box["y"] + box["height"] - (55 if lowest else 16)


def drag(panel, start, end, pause_s=0):
    mouse = panel.page.mouse
    mouse.move(*point_in(panel, start))
    mouse.down()
    time.sleep(pause_s)
    mouse.move(*point_in(panel, end), steps=4)
    mouse.up()


def tooltip(panel, share):
    panel.page.mouse.move(*point_in(panel, share), steps=3)
    return panel.locator("xpath=ancestor::body").locator(".bk-tooltip-content:visible").inner_text()


def check_each_panel(chart):
    """Zooming on any panel changes all of them, and a double click there undoes it."""
    panels, first = chart.locator("[data-panel]").all(), drawn(chart)
    assert len(panels) > 1
    for number, panel in enumerate(panels):
        assert " s\n" in tooltip(panel, 0.5)
        drag(panel, 0.3, 0.6, pause_s=0.5 if number == 1 else 0)
        until(lambda: not alike(drawn(chart), first))
        views = chart.evaluate("(c) => [...c.panels.values()].map(({range}) => range.start)")
        assert len(set(views)) == 1
        chart.page.mouse.dblclick(*point_in(panel, 0.5), delay=30)
        until(lambda: alike(drawn(chart), first))
    return first
