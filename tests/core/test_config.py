import json
from pathlib import Path

import pytest

from traind.core.config.changes import config_changes
from traind.core.config.loading import load_config
from traind.core.errors import UsageError
from traind.trainer.build.pretrained.sources import fetch

BASE = """\
model: {_target_: toy.Net}
step: toy.step
data:
  train: {_target_: toy.Points}
  batch_size: 6
optimizer: {_target_: torch.optim.SGD, lr: 5e-4}
train: {epochs: 2}
"""


@pytest.fixture
def load(tmp_path):
    def load(text=BASE, *overrides, encoding="utf-8"):
        (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "job.yaml", overrides)

    return load


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E3", 1000.0),
        ("-.5", -0.5),
        ("1_000", 1000),
        ("010", 10),
        ("0x10", 16),
        ("'1e-3'", "1e-3"),
        ("2:4", "2:4"),
        ("'0,1'", "0,1"),
        ("[0,5]", [0, 5]),
        ("[1,2,3, 4]", [1, 2, 3, 4]),
        ("[0.9,0.99, 1]", [0.9, 0.99, 1]),
        ("[[1,2], [3,4]]", [[1, 2], [3, 4]]),
        ("{1: 0,2: 5}", {1: 0, 2: 5}),
        ("2024-01-01", "2024-01-01"),
        ("~", None),
        ("yes", True),
        ("[1e-3, {2: 3e0}]", [0.001, {2: 3.0}]),
        ("${total_steps}", "${total_steps}"),
    ],
)
def test_values_are_read_alike_in_arguments_and_overrides(load, text, value):
    in_file = load(BASE.replace("toy.Net", f"toy.Net, x: {text}")).settings.model["x"]
    overridden = load(BASE, f"model.x={text}").settings.model["x"]
    assert repr(in_file) == repr(overridden) == repr(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "optimiser: {}", "job.yaml:8: optimiser: unknown key; did you mean 'optimizer'?"),
        (BASE + "epochs: 3", "job.yaml:8: epochs: unknown key; did you mean 'train.epochs'?"),
        (BASE + "step: other", "job.yaml:8: step: duplicate key, first set on line 2"),
        (BASE.replace("lr:", "lr: 1, lr:"), "job.yaml:6: optimizer.lr: duplicate key"),
        (BASE.replace("6", "six"), "job.yaml:5: data.batch_size: should be a valid integer"),
        (BASE.replace("6", "true"), "data.batch_size: should be a valid integer, not True"),
        (BASE.replace("6", "0"), "data.batch_size: should be greater than or equal to 1"),
        (
            BASE.replace("  batch_size: 6\n", ""),
            "job.yaml:3: data.batch_size: this key is required",
        ),
        (BASE.replace("epochs: 2", ""), "train: set train.epochs or train.max_steps"),
        (BASE + "criterion: {_target_: a.b}", "set `step` or `criterion`, not both"),
        (BASE + "ema: {decai: 1}", "ema.decai: unknown key; did you mean 'decay'?"),
        (BASE + "param_groups: [{match: '(', lrr: 1}]", "param_groups.0.lrr: unknown key; did you"),
        (BASE.replace("{_target_: toy.Net}", "toy.Net"), "job.yaml:1: model: should be a mapping"),
        (BASE.replace("_target_: toy.Net", "target: toy.Net"), "model: needs `_target_`"),
        (BASE + "scheduler: {_target_: a.b}", "train.scheduler_interval: with a scheduler"),
        (BASE + "seed: ${env:UNSET_NAME}", "seed: the environment variable UNSET_NAME is not set"),
        (BASE + "seed: ${steps}", "job.yaml:8: seed: unknown reference ${steps}"),
        (BASE + "seed: ${total_steps}", "can be used only under"),
        (BASE + "checkpoint: {store: 'ftp://x'}", "ftp:// is not supported"),
        (BASE.replace("  batch", "\tbatch"), "job.yaml:5: found a tab"),
        (BASE.replace("model: ", "model:\xa0"), "job.yaml:1: found a no-break space"),
        (BASE + "---\nseed: 1", "job.yaml:8: expected a single document"),
        (BASE + "seed: !!python/name:os.system", "is not supported here"),
        (BASE + "seed: &a [*a]", "does an alias contain itself?"),
        ("# nothing", "job.yaml:1: not a config: it is empty"),
        ("", "job.yaml:1: not a config: it is empty"),
        (BASE.replace("size: ", "size:\t"), "job.yaml:5: found a tab"),
        (BASE + "---\n", "job.yaml:8: expected a single document, but this `---` starts another"),
        (BASE.replace("5e-4", "0,001"), "job.yaml:6: optimizer: 0,001 has a decimal comma; write"),
        (BASE.replace("5e-4", "1,5e-4, x: 1"), "job.yaml:6: optimizer: 1,5e-4 has a decimal comma"),
        (BASE + "ema: {decay: 0,99}", "job.yaml:8: ema: 0,99 has a decimal comma"),
        (BASE + "ema:\n  decay: 0,99", "job.yaml:9: ema.decay: 0,99 has a decimal comma"),
        (BASE + "hooks:\n- _target_: a.b\n  x: -1,5", "job.yaml:10: hooks.0.x: -1,5 has a decimal"),
        (BASE.replace("5e-4", "[0,9, 0,99]"), "job.yaml:6: optimizer.lr: 0,9 has a decimal comma"),
        (BASE.replace("5e-4", "[0,01]"), "job.yaml:6: optimizer.lr: 0,01 has a decimal comma"),
        (BASE.replace("2}", "1,000}"), "and thousands as 1_000"),
        (BASE + "#" * 2**20, "job.yaml:8: the file is too large; a config may have at most"),
        (BASE + "seed: 1\0", "job.yaml:8: found the control character U+0000"),
        (BASE + "seed: " + "9" * 5000, "job.yaml:8: seed: the number has too many digits"),
        (BASE + "seed: " + "[" * 1500, "job.yaml:8: nested over 50 deep"),
        (BASE + "common: {a: &a 1}", "(if it only holds anchors, name it x-common)"),
        (BASE + "_seed: 1", "job.yaml:8: _seed: unknown key"),
        (BASE + "init_from: {path: ~}", "job.yaml:8: init_from.path: should be a valid string"),
    ],
    ids=lambda value: value[-40:],
)
def test_mistakes_name_the_line_the_key_and_the_cause(load, text, message):
    with pytest.raises(UsageError) as raised:
        load(text)
    assert message in str(raised.value)


def test_runaway_aliases_are_refused(load):
    levels = "".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 10)}]\n" for n in range(1, 12))
    with pytest.raises(UsageError, match=r"job.yaml:\d+: with its aliases .* 100,000 values"):
        load(BASE + "k0: &k0 x\n" + levels)
    with pytest.raises(UsageError, match=r"job.yaml:8: with its aliases .* characters"):
        load(BASE + f"k0: &k0 {'x' * 10_000}\n" + levels)


@pytest.mark.parametrize("override", ["lr", "=1", "a..b=1", "step.x=1", "seed=[", "model.x=0,1"])
def test_bad_overrides_are_refused(load, override):
    with pytest.raises(UsageError):
        load(BASE, override)


def test_the_same_config_in_other_clothes(load):
    settings = load().settings
    merged = BASE.replace("{_target_: toy.Points}", "{<<: {_target_: x}, _target_: toy.Points}")
    as_json = json.dumps(settings.model_dump(), indent="\t")
    for text in (BASE.replace("\n", "\r\n"), merged, as_json, BASE + "api:\n"):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
            assert load(text, encoding=encoding).settings == settings


@pytest.mark.parametrize("empty", ["", "~", "null"])
def test_an_empty_section_is_as_good_as_none(load, empty):
    sections = "ema eval hooks init_from metrics optimizers param_groups probes recovery run_dir"
    text = BASE + "".join(f"{name}: {empty}\n" for name in sections.split())
    text += f"checkpoint:\n  best: {empty}\n  metadata: {empty}\n  store: {empty}\n"
    config, plain = load(text + f"notices:\n  file: {empty}\n"), load()
    assert (config.settings, config.run_dir, config.store) == (plain.settings, plain.run_dir, None)


@pytest.mark.parametrize("holder", ["x-common", "_common", ".common"])
def test_anchors_may_have_a_key_of_their_own(load, holder):
    anchors = f"{holder}:\n  sgd: &sgd {{_target_: torch.optim.SGD, lr: 1}}\n  size: &size 6\n"
    text = BASE.replace("_target_: torch.optim.SGD", "<<: *sgd").replace("6", "*size")
    assert load(anchors + text).recorded() == load().recorded()


def path_in(config, key):
    return {
        "run_dir": lambda: config.run_dir,
        "checkpoint.store": lambda: Path(config.store),
        "init_from.path": lambda: fetch(config.settings.init_from.path),
        "notices.file": lambda: Path(config.settings.notices.file).expanduser(),
    }[key]()


@pytest.mark.parametrize("key", ["run_dir", "checkpoint.store", "init_from.path", "notices.file"])
def test_paths_may_have_a_tilde_spaces_and_accents(load, tmp_path, monkeypatch, key):
    monkeypatch.setenv("HOME", str(tmp_path))
    name, setting = "mes donn\xe9es/essai \N{ROCKET}", key.replace(".", ":\n  ")
    text = f"{BASE}{setting}: ~/{name}\n"
    as_json = json.dumps(load(text).settings.model_dump())
    for config in (load(text), load(text, encoding="utf-16"), load(as_json)):
        assert path_in(config, key) == tmp_path / name
    assert path_in(load(BASE, f"{key}=~/run #2"), key) == tmp_path / "run #2"
    assert path_in(load(f"{BASE}{setting}: '~'"), key) == tmp_path
    with pytest.raises(UsageError, match=rf"job.yaml:[89]: {key}: ~runs is no user's home"):
        load(f"{BASE}{setting}: ~runs/a")


def test_paths_start_from_the_file_or_from_where_they_were_typed(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert load().run_dir == tmp_path / "runs" / "job"
    assert load(BASE + "run_dir: out").run_dir == tmp_path / "out"
    assert load(BASE, "run_dir=007").run_dir == tmp_path / "here" / "007"


def test_text_from_the_environment_stays_text(load, monkeypatch):
    monkeypatch.setenv("ROOT", "${total_steps}: [")
    config = load(BASE, "model.path=${env:ROOT}/${total_steps}", r"model.raw=\${env:ROOT}")
    model = config.resolved(("model",), config.settings.model, {"total_steps": 7})
    assert (model["path"], model["raw"]) == ("${total_steps}: [/7", "${env:ROOT}")


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("api.port=1", []),
        ("train.epochs=9", []),
        ("cluster.ranks_per_node=2", []),
        ("data.num_workers=2", []),
        ("data.shuffle=true", []),
        ("optimizer.lr=0.0005", []),
        ("data.shuffle=false", ["data.shuffle"]),
        ("data.micro_batch_size=2", ["data.micro_batch_size"]),
        ("model.depth=null", ["model.depth"]),
        ("train.clip_norm=1", ["train.clip_norm"]),
    ],
)
def test_what_counts_as_a_change(load, override, changed):
    stored = json.loads(json.dumps(load().recorded()))
    changes = config_changes(stored, load(BASE, override).recorded())
    assert [change.key for change in changes] == changed


def test_an_average_and_the_order_of_optimizers_count_as_changes(load):
    def changed(before, after):
        old, new = (json.loads(json.dumps(load(text).recorded())) for text in (before, after))
        return [change.key for change in config_changes(old, new)]

    assert changed(BASE + "ema: {}", BASE + "ema: {evaluate: live}") == []
    assert changed(BASE + "ema: {evaluate: ema}", BASE) == ["ema"]
    start = BASE.replace("optimizer:", "x-sgd: &sgd") + "optimizers:\n"
    a, b = (f"  {name}: {{params: {name}, optimizer: *sgd}}\n" for name in "ab")
    assert changed(start + a + b, start + b + a) == ["optimizers"]


def test_a_signature_is_not_recorded(load):
    recorded = load(BASE, "init_from.path=https://example.com/w.pt?signature=x").recorded()
    assert recorded["init_from"] == {"path": "https://example.com/w.pt"}


def test_what_is_no_config_is_named(load, tmp_path):
    (tmp_path / "train.py").touch()
    for path, cause in ((tmp_path, "is a folder"), (tmp_path / "train.py", "needs a config with")):
        with pytest.raises(UsageError, match=cause):
            load_config(path)
    with pytest.raises(UsageError, match=r"did you mean 'optimizer\.lr'"):
        load(BASE, "train.lr=1")
