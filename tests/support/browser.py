"""Chromium, cut off from everything but one address."""

import contextlib
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium(path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


def new_page(browser, *, width=1100, height=1000, **options):
    """The page lists the hosts it asked for in `hosts`, and uncaught errors in `errors`."""
    page = browser.new_page(viewport={"width": width, "height": height}, **options)
    page.set_default_timeout(90_000)
    page.hosts, page.errors = set(), []

    def asked(request):
        if request.url.startswith(("http", "ws")):
            page.hosts.add(urlsplit(request.url).netloc)

    page.on("request", asked)
    page.on("websocket", asked)
    page.on("pageerror", lambda error: page.errors.append(error.stack or str(error)))
    return page
