import json
import shutil

import pytest

import paper_datasets
from ctaod_platform.cli import main
from support import planned, run_without_ray


@pytest.fixture(scope="session")
def paper_data(tmp_path_factory):
    paper_datasets.write(root := tmp_path_factory.mktemp("data"))
    return root


@pytest.fixture
def command(capfd):
    """Runs `ctaod` in this process, and gives its JSON result."""

    def result(*arguments):
        status = main([*map(str, arguments), "--json"])
        out, err = capfd.readouterr()
        assert status == 0, err
        return json.loads(out)

    return result


@pytest.fixture
def refusal(capfd):
    """Runs `ctaod` on bad input, and gives its message."""

    def message(*arguments):
        assert main(list(map(str, arguments))) == 2
        out, err = capfd.readouterr()
        assert out == "" and err.count("error: ") == 1 and "Traceback" not in err
        return err

    return message


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # No name resolves, so that not even the browser's own services are reached.
        options = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
        yield (own := playwright.chromium.launch(executable_path=chromium, args=options))
        own.close()


@pytest.fixture
def tab(browser):
    """Opens an address. The page's `problems` lists its errors, and its requests outside `allowed`."""
    context = browser.new_context()

    def opened(address, allowed=None, width=1280):
        page = context.new_page()
        page.problems = problems = []

        def route(asked):
            if asked.request.url.startswith(allowed or address):
                return asked.continue_()
            problems.append(asked.request.url)
            return asked.abort()

        page.route("**/*", route)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda said: said.type in ("error", "warning") and problems.append(said.text))
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(address)
        return page

    yield opened
    context.close()


@pytest.fixture(scope="session")
def swept(workspace, tmp_path_factory):
    """A store with a finished skip sweep, and its summary. Tests may add studies, and change nothing."""
    settings = (
        "search={tau1: [0.05, inf], tau2: [1.5, inf], r: [4, 32]}",
        "validation={name: other, dataset: {scenes: {images: 8, split: tuning}}, domains: contrast}",
        "method={ema_rate: 0.2}",
    )
    store, values = tmp_path_factory.mktemp("swept"), json.loads((workspace / "sweep.yaml").read_text())
    return store, run_without_ray(planned("sweep_skip", values, store, *settings))[0]


@pytest.fixture
def copy_of(tmp_path):
    return lambda store: shutil.copytree(store, tmp_path / "copy")
