"""The commands that ask a run something, or tell it something."""

import json
from pathlib import Path

from traind.api.client import Json, StoredRun, find_daemon, open_reader
from traind.cli import text
from traind.core.errors import TraindError, UsageError, suggestion

_DONE = {
    "pause": "paused",
    "resume": "resumed",
    "checkpoints": "checkpoint saved",
    "stop": "stopped",
}


def show_status(target: str, as_json: bool) -> None:
    status = open_reader(target).status()
    print(json.dumps(status) if as_json else _describe_status(status))


def show_lr(target: str, as_json: bool) -> None:
    answer = open_reader(target).lr()
    print(json.dumps(answer) if as_json else text.table(_lr_rows(answer["lr"])))


def show_metrics(target: str, name: str | None, as_json: bool) -> None:
    reader = open_reader(target)
    if name is None:
        answer = reader.metrics()
        rows = [(key, text.number(value)) for key, value in sorted(answer.items())]
    else:
        answer = reader.history(name)
        rows = [
            ("step", name),
            *zip(answer["steps"], map(text.number, answer["values"]), strict=True),
        ]
        if not answer["steps"] and not as_json:
            known = reader.metrics()
            hint = suggestion(name, known) or f"; so far there are: {', '.join(known) or 'none'}"
            raise UsageError(f"the run has no metric '{name}'{hint}")
    print(json.dumps(answer) if as_json else text.table(rows) or "no metrics yet")


def show_checkpoints(target: str, as_json: bool) -> None:
    answer = open_reader(target).checkpoints()
    rows = [
        (entry["id"], entry["step"], text.size(entry["bytes"]), entry["reason"], entry["created"])
        for entry in answer["checkpoints"]
    ]
    listing = text.table([("id", "step", "size", "reason", "created"), *rows])
    print(json.dumps(answer) if as_json else listing if rows else "no checkpoints yet")


def command(target: str, route: str, wait: float, as_json: bool, body: Json | None = None) -> None:
    client = find_daemon(target)
    if client is None:
        state = StoredRun(Path(target)).status()["state"]
        raise TraindError(f"no daemon is running in {target}; the run is {state}")
    record = client.command(route, wait, body)
    if as_json:
        print(json.dumps(record))
    elif record["state"] == "done":
        print(f"{_DONE[route]} at step {record['step']}")
    else:
        print(f"accepted, and still pending after {wait:g} s (command {record['id']})")


def _lr_rows(rates: Json) -> list[tuple[str, str]]:
    return [(name, " ".join(map(text.number, groups))) for name, groups in rates.items()]


def _describe_status(status: Json) -> str:
    total, spent = status["total_steps"], status["goodput"]
    rows: list[tuple[str, object]] = [
        ("state", status["state"]),
        ("step", f"{status['step']} of {total}" if total else status["step"]),
        ("epoch", status["epoch"]),
        *((f"lr {name}", rates) for name, rates in _lr_rows(status["lr"])),
        *((k, text.number(v)) for k, v in status["metrics"].items() if not k.startswith("lr/")),
    ]
    if rates := status["throughput"]:
        speed = (
            f"{rates['steps_per_second']:.3g} steps/s, {rates['samples_per_second']:.0f} samples/s"
        )
        rows.append(("speed", speed))
    if status["eta_seconds"] is not None:
        rows.append(("time left", text.duration(status["eta_seconds"])))
    for best in status["best"]:
        rows.append(
            (f"best {best['metric']}", f"{text.number(best['value'])} at step {best['step']}")
        )
    if last := status["last_checkpoint"]:
        rows.append(("checkpoint", f"{last['id']} at step {last['step']} ({last['reason']})"))
    rows.append(("goodput", f"{spent['ratio']:.1%} of {text.duration(spent['wall_seconds'])}"))
    rows.append(("restarts", status["restarts"]))
    rows += [(f"rank {w['rank']}", f"pid {w['pid']} on {w['host']}") for w in status["workers"]]
    described = text.table(rows)
    if error := status["last_error"]:
        described += f"\nlast error, at step {error['step']}: {error['message']}"
        described += f"\n{error['traceback'].rstrip()}" if error["traceback"] else ""
    return described
