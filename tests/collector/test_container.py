"""What can be checked of the Dockerfile and the compose file without a container engine."""

import json
import re
import subprocess
import sys
import tomllib

import pytest
from ruamel.yaml import YAML

from collector.kit import CONFIGS, Spanvet
from support import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def test_the_build_context_has_all_that_the_wheel_is_made_of():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", "LICENSE", project["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    assert set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)) == needed
    assert re.findall(r"ARG EXTRAS=(.*)", DOCKERFILE)[0] in project["project"]["optional-dependencies"]


def test_the_configs_variables_are_in_the_manual_and_compose_sets_no_other():
    used = {name for path in CONFIGS.glob("*.yaml") for name in re.findall(r"\$\{env:(\w+)", path.read_text())}
    assert used <= set(re.findall(r"`(\w+)`", (ROOT / "docs/collector.md").read_text()))
    assert set(YAML().load(ROOT / "compose.yaml")["services"]["collector"]["environment"]) < used


@pytest.mark.slow
def test_the_health_check_tells_whether_spanvet_answers():
    python, *arguments = json.loads(re.findall(r"HEALTHCHECK .*?CMD (\[.*?\])\n", DOCKERFILE, re.S)[0])
    assert python == "python"
    with Spanvet() as server:
        command = [sys.executable, *(word.replace("4318", str(server.port)) for word in arguments)]
        server.start()
        assert subprocess.run(command, check=False).returncode == 0
        server.stop()
        assert subprocess.run(command, check=False, capture_output=True).returncode == 1
