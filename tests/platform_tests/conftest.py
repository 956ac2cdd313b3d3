import json

import pytest

import paper_datasets
from ctaod_platform.cli import main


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
