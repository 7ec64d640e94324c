import os

import pytest


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    from steady_cli.services import SCHEDULER, TOKENIZER, WORKER

    ours = {option.variable for each in (TOKENIZER, SCHEDULER, WORKER) for option in each.options}
    for name in ours & os.environ.keys():
        monkeypatch.delenv(name)
