"""Finds the step functions in a config or in its model, and gives them one calling convention."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from traind.core.config.reader import KeyPath
from traind.core.config.schema import DEFAULT_OPTIMIZER, Settings
from traind.trainer.build.instantiate import Builder
from traind.trainer.conventions import ONLY_THE_LOSS, Step, StepMistake, Steps, describe
from traind.trainer.data.loading import MicroBatch
from traind.trainer.features.lightning import Lightning
from traind.trainer.features.tokens import token_counter


def choose_steps(
    settings: Settings,
    builder: Builder,
    model: nn.Module,
    lightning: Lightning | None,
    optimizer: Callable[[], object],
) -> Steps:
    objects: dict[str, Any] = {}

    def function_step(
        name: str, key: KeyPath, spec: str | Mapping[str, object] | None
    ) -> Step | None:
        if (function := builder.function(key, spec)) is None:
            return None
        objects[name] = function
        if cause := _misfit(function):
            raise builder.error(key, cause)
        return Step(lambda model, batch: function(model, batch.data), key)

    main = function_step("step", ("step",), settings.step)
    evaluation = function_step("eval_step", ("eval_step",), settings.eval_step)
    if (criterion := builder.function(("criterion",), settings.criterion)) is not None:
        objects["criterion"] = criterion
        main = Step(functools.partial(_criterion_step, criterion), ("criterion",))
    elif main is None and lightning:
        main = Step(lightning.training_step, ("model",))
        evaluation = evaluation or Step(lightning.evaluation_step, ("model",))
    elif main is None and hasattr(model, "train_step"):
        main = _method_step(model, "train_step", optimizer)
        if evaluation is None and hasattr(model, "val_step"):
            evaluation = _method_step(model, "val_step", optimizer)
    main = main or Step(_keyword_step, ("step",), count_targets=token_counter(model))

    train = {} if settings.optimizers else {DEFAULT_OPTIMIZER: main}
    for name, named in settings.optimizers.items():
        step = function_step(f"step.{name}", ("optimizers", name, "step"), named.step) or main
        train[name] = replace(step, loss=named.loss)
    distinct = {step.call: step for step in train.values()}
    return Steps(train, [evaluation] if evaluation else list(distinct.values()), objects)


def _misfit(function: Callable[..., object]) -> str | None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    with contextlib.suppress(TypeError):
        if list(signature.bind(None, None).arguments) != ["batch", "model"]:
            return None
    names = ", ".join(signature.parameters)
    return f"it takes ({names}), but is called as step(model, batch). {ONLY_THE_LOSS}"


def _criterion_step(criterion: Any, model: nn.Module, batch: MicroBatch) -> dict[str, Any]:
    if not isinstance(batch.data, list | tuple) or len(batch.data) != 2:
        raise StepMistake(
            f"needs samples that are (inputs, targets) pairs, and got {describe(batch.data)}. "
            "For other batches, set `step` instead"
        )
    inputs, targets = batch.data
    outputs = model(inputs)
    loss = criterion(outputs, targets)
    values = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
    return values if model.training else {"outputs": outputs, "targets": targets, **values}


def _method_step(model: nn.Module, name: str, optimizer: Callable[[], object]) -> Step:
    """mmcv's models take the optimizer too."""
    takes_optimizer = "optimizer" in inspect.signature(getattr(model, name)).parameters

    def call(module: nn.Module, batch: MicroBatch) -> object:
        extra = {"optimizer": optimizer()} if takes_optimizer else {}
        return getattr(module, name)(batch.data, **extra)

    return Step(call, ("model",))


def _keyword_step(model: nn.Module, batch: MicroBatch) -> object:
    if not isinstance(batch.data, Mapping):
        raise StepMistake(
            "set `step`, or `criterion` for (inputs, targets) batches. With neither, traind calls "
            f"model(**batch), which needs a mapping, and the batch is {describe(batch.data)}"
        )
    try:
        returned = model(**batch.data)
    except TypeError as error:
        if "forward()" not in str(error) or not _refuses_keywords(model, batch.data):
            raise
        raise StepMistake(
            f"set `step`. With no step or criterion, traind calls model(**batch), and {error}"
        ) from None
    return returned[0] if isinstance(returned, tuple) and returned else returned


def _refuses_keywords(model: nn.Module, keywords: Mapping[str, object]) -> bool:
    with contextlib.suppress(TypeError):
        inspect.signature(model.forward).bind(**keywords)
        return False
    return True
