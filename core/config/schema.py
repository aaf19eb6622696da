"""Every key of the config file, with its type and default."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

DEFAULT_CHECKPOINT_SECONDS = 300.0


def _whole(value: Any) -> Any:
    """Let `1e5` stand for a count."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _has_target(spec: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(spec.get("_target_"), str):
        raise ValueError("needs `_target_`, the dotted name of a class or function")
    return spec


def _name_or_target(value: Any) -> Any:
    if isinstance(value, dict):
        return _has_target(value)
    if value is None or isinstance(value, str):
        return value
    raise ValueError("must be the dotted name of a function, or a mapping with `_target_`")


Count = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
PositiveCount = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]
Target = Annotated[dict[str, Any], AfterValidator(_has_target)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


class DataConfig(Section):
    train: Target
    val: Target | None = None
    batch_size: PositiveCount
    micro_batch_size: PositiveCount | None = None
    shuffle: bool = True
    drop_last: bool = False
    num_workers: Count = 0


class TrainConfig(Section):
    epochs: PositiveCount | None = None
    max_steps: PositiveCount | None = None
    scheduler_interval: Literal["step", "epoch"] | None = None
    scheduler_metric: Text | None = None
    clip_norm: Positive | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: PositiveCount | None = None
    deterministic: bool = False

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.epochs is None and self.max_steps is None:
            raise ValueError("set train.epochs or train.max_steps")
        return self


class EvalConfig(Section):
    every_epochs: PositiveCount = 1
    every_steps: PositiveCount | None = None


class CheckpointConfig(Section):
    every_steps: PositiveCount | None = None
    every_epochs: PositiveCount | None = None
    every_seconds: Positive | None = None
    keep_last: PositiveCount = 3
    max_wait_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 2.0
    store: Text | None = None

    @property
    def interval_seconds(self) -> float | None:
        if self.every_seconds or self.every_steps or self.every_epochs:
            return self.every_seconds
        return DEFAULT_CHECKPOINT_SECONDS


class RecoveryConfig(Section):
    max_restarts: Count = 5
    hang_seconds: Positive = 600.0
    startup_seconds: Positive | None = None
    eval_seconds: Positive | None = None
    grace_seconds: Positive | None = None
    on_nonfinite: Literal["skip", "rollback", "pause", "fail"] = "skip"
    max_skips: PositiveCount = 10
    rollback_steps: PositiveCount = 10
    max_rollbacks: Annotated[Count, Field(le=16)] = 3

    @property
    def deadlines(self) -> dict[str, float]:
        """How long the ranks may be silent, by phase."""
        return {
            "start-up": self.startup_seconds or max(60.0, 3 * self.hang_seconds),
            "step": self.hang_seconds,
            "evaluation": self.eval_seconds or self.hang_seconds,
        }


class ClusterConfig(Section):
    # Each rank's descriptors go to the launcher in one message, which Linux limits to 253.
    ranks_per_node: Annotated[PositiveCount, Field(le=60)] = 1
    strategy: Literal["ddp"] = "ddp"


class ApiConfig(Section):
    host: Text = "127.0.0.1"
    port: Annotated[Count, Field(le=65535)] | None = None


class Settings(Section):
    run_dir: Text | None = None
    seed: Annotated[Count, Field(lt=2**32)] = 0
    model: Target
    step: Annotated[Any, AfterValidator(_name_or_target)] = None
    criterion: Target | None = None
    data: DataConfig
    optimizer: Target
    scheduler: Target | None = None
    train: TrainConfig
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    cluster: ClusterConfig = ClusterConfig()
    api: ApiConfig = ApiConfig()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.step is None and self.criterion is None:
            raise ValueError("set `step`, or `criterion` for (inputs, targets) batches")
        if self.step is not None and self.criterion is not None:
            raise ValueError("set `step` or `criterion`, not both")
        if self.scheduler is not None and self.train.scheduler_interval is None:
            raise ValueError("train.scheduler_interval: with a scheduler, set it to step or epoch")
        return self
