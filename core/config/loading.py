"""From a file and command-line overrides to a validated `Config`."""

import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, cast

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from typing_extensions import TypeVar

from traind.core.buckets.address import SCHEMES, is_url, parse_address
from traind.core.config import references
from traind.core.config.describe import section_at, sections
from traind.core.config.reader import (
    NO_BREAK_SPACE,
    KeyPath,
    dotted,
    parse_scalar,
    read_file,
    read_text,
)
from traind.core.config.schema import Settings
from traind.core.config.script import AnySettings, ScriptSettings, keys_without_effect
from traind.core.errors import UsageError, suggestion

S = TypeVar("S", bound=AnySettings, default=Settings, covariant=True)

_ARGUMENTS_HINT = ". The script's own arguments go after --"
_PATH_KEYS = (
    ("script",),
    ("run_dir",),
    ("checkpoint", "store"),
    ("init_from", "path"),
    ("notices", "file"),
    ("api", "tls", "certificate"),
    ("api", "tls", "key"),
)
# As in Compose and GitLab files, a key named like this may be there only to hold anchors.
_ANCHOR_HOLDERS = ("x-", "_", ".")
# The run's length is known only once the datasets are built, so only later objects can use it.
_MAY_USE_RUN_VALUES = (
    "model",
    "step",
    "criterion",
    "optimizer",
    "scheduler",
    "optimizers",
    "hooks",
)


@dataclass(frozen=True)
class Source:
    """Where each key was set, for error messages."""

    file: Path
    lines: Mapping[KeyPath, int]
    overridden: Sequence[KeyPath]

    def is_overridden(self, path: KeyPath) -> bool:
        return any(path[: len(key)] == key for key in self.overridden)

    def describe(self, path: KeyPath, cause: str) -> str:
        if self.is_overridden(path) or (
            path not in self.lines and path and any(k[: len(path)] == path for k in self.overridden)
        ):
            return f"{self.file} (command line): {dotted(path)}: {cause}"
        parents = (path[:length] for length in range(len(path), 0, -1))
        line = next((f":{self.lines[key]}" for key in parents if key in self.lines), "")
        return ": ".join(part for part in (f"{self.file}{line}", dotted(path), cause) if part)

    def error(self, path: KeyPath, cause: str) -> UsageError:
        return UsageError(self.describe(path, cause))


@dataclass(frozen=True)
class Config(Generic[S]):
    """A validated config, with its paths resolved. A bare `Config` is one for traind's own loop."""

    settings: S
    source: Source
    folder: Path
    run_dir: Path
    store: str | None
    templates: Mapping[KeyPath, str]
    """The values that have references, as they were written."""
    environment: Mapping[KeyPath, Mapping[str, Any]]
    """What the environment gave for each of those."""
    script: Path | None = None

    def resolved(self, path: KeyPath, value: Any, run_values: Mapping[str, int]) -> Any:
        """`value`, which is the part of the settings at `path`, with the run's values filled in."""

        def fill(key: KeyPath, leaf: Any) -> Any:
            if key not in self.templates or not isinstance(leaf, str):
                return leaf
            return references.substitute(
                self.templates[key], {**self.environment[key], **run_values}
            )

        return references.map_leaves(value, fill, path)

    def recorded(self) -> dict[str, Any]:
        """The config as checkpoints hold it.

        Text from the environment stays a reference, since it may be a secret or a scratch path.
        Defaults are left out, so that a key which a later release adds is no change.
        """
        recorded: dict[str, Any] = references.map_leaves(
            self.settings.model_dump(exclude_defaults=True, exclude={"api": {"webhook"}}),
            lambda key, leaf: self.templates.get(key, leaf) if isinstance(leaf, str) else leaf,
        )
        if init := recorded.get("init_from"):
            init["path"] = without_secret(init["path"])
        if self.script:  # its folder may move
            recorded["script"] = self.script.name
        return recorded

    def keys_that_use(self, run_value: str) -> list[KeyPath]:
        return [
            key for key, text in self.templates.items() if run_value in references.names_in(text)
        ]


AnyConfig = Config[AnySettings]


def without_secret(url: str) -> str:
    """A signed URL has its secret in the query."""
    return url.partition("?")[0]


def load_config(file: Path, overrides: Sequence[str] = ()) -> Config:
    """For the commands that build the model, which only a config can tell them how to do."""
    config = load_any_config(file, overrides)
    if config.script:
        raise UsageError(
            f"{file}: this command needs a config with `model` and `data`. A script builds its "
            "model itself, so traind can only run it"
        )
    return cast(Config, config)


def _read_tree(file: Path) -> tuple[dict[Any, Any], Mapping[KeyPath, int], Container[str | int]]:
    """The keys, their lines, and those that hold anchors. A script stands for `script: FILE`."""
    if file.suffix == ".py":
        return {"script": file.name}, {}, ()
    document = read_file(file)
    if not isinstance(document.value, dict):
        found = "it is empty" if document.value is None else "it is not a mapping of keys to values"
        raise UsageError(f"{file}:1: not a config: {found}. `traind init DIR` writes an example")
    tree = {
        key: value
        for key, value in document.value.items()
        if not (key in document.with_anchors and str(key).startswith(_ANCHOR_HOLDERS))
    }
    return tree, document.lines, document.with_anchors


def split_arguments(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those before the first `--`, and the rest, which starts with it."""
    cut = [*words, "--"].index("--")
    return list(words[:cut]), list(words[cut:])


def load_any_config(file: Path, overrides: Sequence[str] = ()) -> AnyConfig:
    """`file` is YAML or a script. For a script, what follows `--` in `overrides` is its `args`."""
    tree, lines, with_anchors = _read_tree(file)
    overrides, arguments = split_arguments(overrides)
    if "script" not in tree:
        overrides, arguments = overrides + arguments[1:], []
    source = Source(file, lines, [_override(tree, text, file) for text in overrides])
    if "script" in tree and (idle := keys_without_effect(tree)):
        causes = (source.describe(key, f"not for a script: {why}") for key, why in idle.items())
        raise UsageError("\n".join(causes))
    if arguments:
        tree.pop("args", None)

    templates = {
        key: leaf for key, leaf in references.leaves(tree) if isinstance(leaf, str) and "${" in leaf
    }
    environment = {key: _look_up(text, key, source) for key, text in templates.items()}
    tree = references.map_leaves(
        tree,
        lambda key, leaf: (
            references.substitute(leaf, environment[key]) if key in templates else leaf
        ),
    )
    tree = references.map_leaves(tree, lambda key, leaf: _as_meant(key, leaf, source))
    tree |= {"args": arguments[1:]} if arguments else {}  # as typed: `${` means nothing in them
    kind: type[AnySettings] = ScriptSettings if "script" in tree else Settings
    try:
        settings = kind.model_validate(tree)
    except ValidationError as error:
        raise UsageError(_explain(error.errors(), source, templates, with_anchors)) from None

    folder = file.absolute().parent

    def locate(key: KeyPath, text: str) -> Path:
        start = Path.cwd() if source.is_overridden(key) else folder
        return Path(os.path.normpath(start / Path(text).expanduser()))

    store = settings.checkpoint.store
    if store is not None:
        key = ("checkpoint", "store")
        store = _object_url(store, key, source) if is_url(store) else str(locate(key, store))
    script, weights = None, ""
    if isinstance(settings, Settings):
        weights = settings.init_from.path if settings.init_from else ""
    elif not (script := locate(("script",), settings.script)).is_file():
        raise source.error(("script",), f"there is no file {script}")
    if is_url(weights) and weights.partition("://")[0] in SCHEMES:
        _object_url(weights, ("init_from", "path"), source)
    run_dir = (
        locate(("run_dir",), settings.run_dir) if settings.run_dir else folder / "runs" / file.stem
    )
    return Config(settings, source, folder, run_dir, store, templates, environment, script)


def _object_url(url: str, key: KeyPath, source: Source) -> str:
    """Checked here, before a URL that holds a secret can be logged or stored."""
    try:
        return str(parse_address(url))
    except UsageError as error:
        raise source.error(key, str(error)) from None


def _as_meant(key: KeyPath, leaf: Any, source: Source) -> Any:
    """An empty section is its default, and a path's `~` has to be somebody's home."""
    if leaf is None and (section := section_at(key[:-1])):
        field = section.model_fields.get(str(key[-1]))
        return field.get_default() if field and field.default in ([], {}) else None
    if key in _PATH_KEYS and isinstance(leaf, str):
        try:
            Path(leaf).expanduser()
        except (RuntimeError, ValueError):
            cause = f"{leaf.partition('/')[0]} is no user's home folder; yours is written ~/"
            raise source.error(key, cause) from None
    return leaf


def _override(tree: dict[Any, Any], text: str, file: Path) -> KeyPath:
    """Apply one `a.b=value`, and return the key that it set."""
    name, equals, value = text.partition("=")
    if not equals or not all(name.split(".")):
        example = (
            f"checkpoint.every_steps=100{_ARGUMENTS_HINT}"
            if "script" in tree
            else "optimizer.lr=1e-3"
        )
        raise UsageError(f"'{text}' is not an override; write key=value, as in {example}")
    path: KeyPath = ()
    node: Any = tree
    parts = name.split(".")
    for part in parts:
        key: str | int = int(part) if part.isdecimal() else part
        in_list = isinstance(node, list) and isinstance(key, int) and key < len(node)
        if not in_list and not isinstance(node, dict):
            raise UsageError(f"{file} (command line): {name}: {dotted(path)} has no entry '{part}'")
        path = (*path, key)
        if len(path) == len(parts):
            node[key] = (
                value if path in _PATH_KEYS and value != "null" else read_text(value, text).value
            )
        elif not in_list and node.get(key) is None:
            node[key] = {}
        node = node[key]
    return path


def _look_up(text: str, key: KeyPath, source: Source) -> dict[str, Any]:
    """The environment's value for each reference in `text`."""
    values: dict[str, Any] = {}
    for name in references.names_in(text):
        if name.startswith("env:"):
            value = os.environ.get(name.removeprefix("env:"))
            if value is None:
                raise source.error(key, f"the environment variable {name[4:]} is not set")
            typed = text == f"${{{name}}}" and key not in _PATH_KEYS
            number = parse_scalar(value) if typed else None
            values[name] = number if isinstance(number, int | float) else value
        elif name not in references.RUN_VALUES:
            known = "${total_steps}, ${steps_per_epoch} and ${env:NAME}. To use a value twice, "
            known += "give it a YAML anchor: `&size 32`, then `*size`"
            raise source.error(key, f"unknown reference ${{{name}}}; there are {known}")
        elif key[0] not in _MAY_USE_RUN_VALUES:
            places = ", ".join(_MAY_USE_RUN_VALUES)
            raise source.error(key, f"${{{name}}} can be used only under {places}")
    return values


def _explain(
    errors: list[ErrorDetails],
    source: Source,
    templates: Mapping[KeyPath, str],
    with_anchors: Container[str | int],
) -> str:
    lines = []
    # A misspelt key is also a missing one. The misspelling is the cause, so it goes first.
    for error in sorted(errors, key=lambda error: error["type"] != "extra_forbidden"):
        path = error["loc"]
        match error["type"]:
            case "extra_forbidden" if "\N{NO-BREAK SPACE}" in str(path[-1]):
                line = source.lines.get(path, 1)
                return f"{source.file}:{line}: {NO_BREAK_SPACE}"
            case "extra_forbidden" | "invalid_key":
                cause = "unknown key" + _nearest_key(path, source.file.suffix == ".py")
                if len(path) == 1 and path[0] in with_anchors:
                    cause += f" (if it only holds anchors, name it x-{path[0]})"
            case "missing":
                cause = "this key is required"
            case "value_error":
                cause = error["msg"].removeprefix("Value error, ")
            case "dict_type" | "model_type":
                example = (
                    ", such as {_target_: module.Name}" if error["type"] == "dict_type" else ""
                )
                cause = f"should be a mapping{example}, not {templates.get(path, error['input'])!r}"
            case _:
                wanted = error["msg"].removeprefix("Input ")
                cause = f"{wanted}, not {templates.get(path, error['input'])!r}"
        lines.append(source.describe(path, cause))
    return "\n".join(lines)


def _nearest_key(path: KeyPath, is_script: bool) -> str:
    word, here = str(path[-1]), section_at(path[:-1])
    if is_script and len(path) == 1:
        return suggestion(word, ScriptSettings.model_fields) or _ARGUMENTS_HINT
    if word in ("lr", "learning_rate") and len(path) <= 2:
        return "; did you mean 'optimizer.lr'?"
    for prefix, section in sections().items():
        if word in section.model_fields and len(path) <= 2:
            return f"; did you mean '{dotted((*prefix, word))}'?"
    keys = here.model_fields if here else {}
    return suggestion(word, keys) or f"; the keys here are {', '.join(keys)}"
