"""What programs may rely on. A line may be added to `surface.txt`, and none changed or removed."""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import traind
from tests.harness import ENDLESS
from traind import probes, schedulers
from traind.cli.app import app
from traind.core import errors
from traind.core.config import describe
from traind.core.config.reader import dotted
from traind.trainer.features.hooks import EVENTS, Context

FROZEN = Path(__file__).with_name("surface.txt")


def command_line():
    for name, command in typer.main.get_command(app).commands.items():
        parameters = command.params
        arguments = [p.metavar for p in parameters if p.param_type_name == "argument"]
        yield " ".join(["command", name, *arguments])
        yield from (f"option {name} {o}" for p in parameters for o in p.opts if o.startswith("-"))
    yield from (f"exit {name} {code}" for name, code in vars(errors).items() if "EXIT_" in name)


def python():
    owners = {"Client": traind.Client, "probes": probes, "schedulers": schedulers}
    for prefix, owner in owners.items():
        for name, value in vars(owner).items():
            is_own = getattr(value, "__module__", "").endswith((prefix, "api.client"))
            if callable(value) and is_own and (name == "__init__" or not name.startswith("_")):
                parameters = inspect.signature(value).parameters
                yield f"python {prefix}.{name}"
                yield from (f"python {prefix}.{name} {i} {p}" for i, p in enumerate(parameters))
    yield from (f"python {name}" for name in traind.__all__)
    yield from (f"hook {name}" for name in EVENTS)
    yield from (f"context {field.name}" for field in dataclasses.fields(Context))


def served(daemon):
    description = daemon.get("/openapi.json")
    for path, methods in description["paths"].items():
        for method, route in methods.items():
            yield f"route {method.upper()} {path}"
            yield from (
                f"route {method.upper()} {path} {p['name']}" for p in route.get("parameters", [])
            )
    for name, schema in description["components"]["schemas"].items():
        yield from (f"member {name}.{member}" for member in schema.get("properties", []))
    yield from (f"metric {name}" for name in daemon.get("/v1/metrics"))
    series = re.findall(r"# TYPE (\w+ \w+)", daemon.http.get(f"{daemon.url}/metrics").text)
    yield from (f"prometheus {each}" for each in series)


def test_the_public_surface_is_as_it_was_released(make_project):
    project = make_project({**ENDLESS, "train.clip_norm": 1, "ema": {}})
    project.slow_down()
    daemon = project.start()
    daemon.wait_for_step(5)
    daemon.post("checkpoints")
    keys = (f"key {dotted(path)}" for path, _ in describe.all_keys())
    surface = {*command_line(), *python(), *served(daemon), *keys}
    frozen = set(FROZEN.read_text().splitlines())
    assert not frozen - surface, "these were released, and must keep working"
    assert not surface - frozen, "add to surface.txt:\n" + "\n".join(sorted(surface - frozen))
