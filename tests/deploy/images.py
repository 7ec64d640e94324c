"""What docker/Dockerfile says of each image, for tests that have no Docker engine."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass, field, replace

from tests.support.cluster import ROOT


@dataclass
class Stage:
    environment: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)  # the RUN lines, with those that it inherits
    entrypoint: list = field(default_factory=list)
    command: list = field(default_factory=list)
    user: str = "root"
    builder: "Stage | None" = None  # the stage that its /opt/steady comes from


def read_stages():
    stages, stage = {}, Stage()
    text = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "")
    for word, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if word == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = replace(stages.get(parent, Stage()))
        elif word == "ENV":
            stage.environment = stage.environment | dict(p.split("=", 1) for p in shlex.split(rest))
        elif word == "RUN":
            stage.steps = [*stage.steps, re.sub(r"^--mount=\S+\s+", "", rest)]
        elif word == "COPY" and (source := re.match(r"--from=(\S+)", rest)):
            stage.builder = stages[source[1]]
        elif word == "ENTRYPOINT":
            stage.entrypoint = json.loads(rest)
        elif word == "CMD":
            stage.command = json.loads(rest)
        elif word == "USER":
            stage.user = rest
    return stages


STAGES = read_stages()


def copy_context(folder):
    """The files that .dockerignore lets into a build."""
    everything, *rules = (ROOT / ".dockerignore").read_text().split()
    assert everything == "*"
    ignore = shutil.ignore_patterns(*(r.removeprefix("**/") for r in rules if r[0] != "!"))
    for name in (rule[1:] for rule in rules if rule[0] == "!"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder / name)
    return folder
