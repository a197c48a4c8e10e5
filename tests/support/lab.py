"""JupyterLab on loopback, and a notebook in it as a user would drive it."""

import ast
import contextlib
import json
import secrets
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path

import nbformat
import psutil

from support.tools import clean_environment, free_port

CHART = "llmprof-chart-v1"
SHEET = f"{CHART}-sheet"
# The number of points in each panel's first line, read from Bokeh's own data or else the sketch's.
POINTS = """(chart) => Object.fromEntries(chart.querySelector(":scope > canvas")
    ? Object.entries(chart.drawn.panels).map(([key, {lines}]) => [key, lines.data.t_s[0]?.length])
    : [...chart.panels ?? []].map(([key, {parts}]) => [key, parts.get("lines").data.t_s[0]?.length])
)"""
_PANEL = "jupyterapp.shell.currentWidget"
_OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


class Lab:
    def __init__(self, folder, environment=None, app="jupyterlab", *, windowed=True):
        """Unless it is `windowed`, it renders every cell, and not only those on screen."""
        self._app, self.folder = app, folder / "notebooks"
        self.folder.mkdir()
        port = free_port()
        self.address, self._token = f"127.0.0.1:{port}", secrets.token_hex(16)
        command = [sys.executable, "-m", app, "--no-browser", "--allow-root", *_OFFLINE]
        command += ["--ip=127.0.0.1", f"--port={port}", "--expose-app-in-browser"]
        settings = clean_environment(folder) | {"JUPYTER_TOKEN": self._token} | (environment or {})
        config = Path(settings["JUPYTER_CONFIG_DIR"])
        _configure(config, "apputils-extension/notification", fetchNews="false")
        if not windowed:
            _configure(config, "notebook-extension/tracker", windowingMode="none")
        self._log = folder / "lab.log"
        with self._log.open("w") as log:
            self._server = subprocess.Popen(
                command, cwd=self.folder, env=settings, stdout=log, stderr=log
            )

    def __enter__(self):
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and self._server.poll() is None:
            with contextlib.suppress(OSError):
                self._api("status")
                return self
            time.sleep(0.2)
        self._server.kill()
        raise RuntimeError(f"JupyterLab did not start:\n{self._log.read_text()}")

    def __exit__(self, *_):
        # A page that is connecting to a kernel which has gone can keep the server from ending.
        kernels = psutil.Process(self._server.pid).children(recursive=True)
        self._server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._server.wait(8)
        for process in (*kernels, self._server):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._server.wait()

    def _api(self, path, method="GET"):
        url = f"http://{self.address}/api/{path}?token={self._token}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, method=method), timeout=30) as response:
            return json.loads(response.read() or "null")

    def stop_kernels(self):
        for session in self._api("sessions"):
            self._api(f"sessions/{session['id']}", "DELETE")

    def new(self, page, *cells):
        """Write a notebook, and open it on a fresh kernel."""
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        path = self.folder / f"{uuid.uuid4().hex}.ipynb"
        nbformat.write(notebook, path)
        opened = self.open(page, path)
        page.wait_for_function(f"{_PANEL}.sessionContext.session?.kernel?.status === 'idle'")
        return opened

    def open(self, page, path, *, kernel=True):
        if self._app == "notebook":
            page.goto(f"http://{self.address}/notebooks/{path.name}?token={self._token}")
            page.wait_for_selector(".jp-Notebook .jp-Cell")
            return Notebook(page, path)
        workspace = uuid.uuid4().hex
        page.goto(f"http://{self.address}/lab/workspaces/{workspace}?token={self._token}")
        page.wait_for_function("window.jupyterapp")
        page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        notebook = Notebook(page, path)
        preference = {} if kernel else {"shouldStart": False, "shouldReuse": False}
        notebook.command("docmanager:open", path=path.name, kernelPreference=preference)
        page.wait_for_selector(".jp-Notebook .jp-Cell")
        return notebook


def _configure(config, plugin, **settings):
    path = config / f"lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings))


class Notebook:
    def __init__(self, page, path):
        self.page, self.path = page, path

    def command(self, name, **arguments):
        """Start one of JupyterLab's commands, and do not wait for it."""
        self.page.evaluate("([n, a]) => void jupyterapp.commands.execute(n, a)", [name, arguments])

    def run_all(self):
        self.command("notebook:run-all-cells")

    def run(self, number, source=None):
        """Run a cell, with a new source if one is given, and wait for its end."""
        select = f"""([number, source]) => {{
            const {{content}} = {_PANEL};
            content.activeCellIndex = number;
            content.deselectAll();
            if (source) content.activeCell.model.sharedModel.setSource(source);
            return jupyterapp.commands.execute("notebook:run-cell").then(() => 0);
        }}"""
        self.page.evaluate(select, [number, source])

    def restart(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.restartKernel()")

    def evaluate(self, expression):
        """In the notebook's kernel, as another cell would."""
        ask = f"""async (it) => {{
            const {{kernel}} = {_PANEL}.sessionContext.session;
            const reply = await kernel.requestExecute({{code: "", user_expressions: {{it}}}}).done;
            return reply.content.user_expressions.it;
        }}"""
        return ast.literal_eval(self.page.evaluate(ask, expression)["data"]["text/plain"])

    def wait_for(self, selector):
        found = self.page.locator(selector).last
        found.wait_for()
        found.scroll_into_view_if_needed()
        return found

    def points(self, within=".llmprof-live"):
        charts = self.page.locator(f"{within} {CHART}")
        return (charts.evaluate_all(f"(charts) => charts.map({POINTS})") or [{}])[-1]

    def save(self):
        self.page.evaluate(f"{_PANEL}.context.save()")
        return nbformat.read(self.path, 4)

    def use_theme(self, name):
        self.command("apputils:change-theme", theme=name)
        self.page.wait_for_selector(f'body[data-jp-theme-name="{name}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
