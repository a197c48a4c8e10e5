"""Hosts that show HTML and have no IPython kernel, with a real marimo standing for them."""

import contextlib
import socket
import subprocess
import sys

import psutil
import pytest
from support import charts
from support.recordings import MARKUP
from support.tools import clean_environment, free_port

NOTEBOOK = f"""
import marimo

app = marimo.App()


@app.cell
def _():
    import time

    import llmprof_magic

    def letters():
        for letter in "abc":
            time.sleep(0.05)
            yield letter

    with llmprof_magic.Profiler(label={MARKUP!r}, live=True) as profiler:
        list(llmprof_magic.stream(letters()))
    run = profiler.result
    return llmprof_magic, run


@app.cell
def _(llmprof_magic, run):
    llmprof_magic.compare(run, run)
    return


@app.cell
def _(run):
    run.replay()
    return


@app.cell
def _(run):
    run.explain()
    return


@app.cell
def _(llmprof_magic):
    llmprof_magic.holders()
    return


@app.cell
def _(llmprof_magic, run):
    llmprof_magic.history(days=1)
    return
"""


@contextlib.contextmanager
def marimo(folder, source):
    """Serve a notebook on loopback, and give its address."""
    (folder / "notebook.py").write_text(source, encoding="utf-8")
    (folder / ".marimo.toml").write_text('[display]\ntheme = "system"\n')
    port, log = free_port(), folder / "marimo.log"
    command = [sys.executable, "-m", "marimo", "run", "notebook.py", "--headless", "--no-sandbox"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    own = {f"XDG_{kind}_HOME": str(folder) for kind in ("CONFIG", "CACHE", "STATE")}
    settings = clean_environment(folder) | own | {"MARIMO_SERVER_SKIP_UPDATE_CHECK": "1"}

    def is_listening():
        assert server.poll() is None, log.read_text()
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return True

    with (
        log.open("w") as out,
        subprocess.Popen(command, cwd=folder, env=settings, stdout=out, stderr=out) as server,
    ):
        try:
            charts.until(is_listening)
            yield f"127.0.0.1:{port}"
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(server.pid).children(recursive=True):
                    child.kill()
            server.kill()


@pytest.mark.slow
@pytest.mark.browser
def test_marimo_shows_each_result_as_its_card_in_both_themes(page, tmp_path):
    with marimo(tmp_path, NOTEBOOK) as address:
        page.goto(f"http://{address}")
        for kind in ("comparison", "explanation", "holders", "history"):
            page.locator(f".llmprof-{kind}").wait_for()
        card = page.locator(".llmprof-profile")
        assert MARKUP in card.inner_text()
        picture = card.locator("img").first
        assert charts.pixels(picture).mean() > 200
        page.emulate_media(color_scheme="dark")
        charts.until(lambda: charts.pixels(picture).mean() < 60)
        assert charts.contrast(card.get_by_text(MARKUP).first) > 7

        replay = page.frame_locator("iframe").locator(".llmprof-replay")
        fits = "(replay) => replay.getBoundingClientRect().bottom <= innerHeight"
        charts.until(lambda: replay.evaluate(fits) and charts.pixels(replay).mean() < 60)
        pictures = []
        for token in (1, 3):
            replay.get_by_role("slider").fill(str(token))
            replay.get_by_text(f"{token} of 3").wait_for()
            pictures.append(charts.drawn(replay.locator("img")))
        assert not charts.alike(*pictures)
        first_titles, last_titles = (each.min(axis=2) > 200 for each in pictures)
        assert first_titles[last_titles].mean() > 0.99
        assert (page.hosts, page.evaluate("window.hacked")) == ({address}, None)


@pytest.mark.slow
def test_ipython_in_a_terminal_draws_no_card(tmp_path):
    code = (
        "import llmprof_magic, sys\n"
        "display(llmprof_magic.Profiler().start().stop())\n"
        "print('matplotlib' in sys.modules)"
    )
    command = [sys.executable, "-m", "IPython", "--no-banner", "-c", code]
    printed = subprocess.check_output(command, env=clean_environment(tmp_path), text=True)
    assert "Wall time" in printed
    assert printed.split()[-1] == "False"
