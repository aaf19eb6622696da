"""The routes that steer a run."""

from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from traind.api.guard import BEARER
from traind.api.problems import documented, problem
from traind.core.journal import Command
from traind.daemon.lead.commands import Commands

Wait = Annotated[
    float, Query(ge=0, le=3600, description="Seconds to wait for the effect before answering 202.")
]
_ERRORS = {
    401: "The token is missing or wrong.",
    404: "The run has no such checkpoint.",
    409: "The command makes no sense in the run's state.",
    413: "The body is too long.",
    422: "A parameter or the body is invalid.",
    429: "Too many commands are pending.",
    503: "The command failed. The problem also has the members of its record.",
}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class PauseBody(_Body):
    release: bool = Field(False, examples=[True])


class ScaleBody(_Body):
    scale: float = Field(gt=0, le=1e6, examples=[0.5])


class RollbackBody(_Body):
    checkpoint: str = Field(examples=["ID"])


B = TypeVar("B", bound=_Body)


async def _read(request: Request, kind: type[B]) -> B:
    """Parse the body ourselves, because `curl -d` sends JSON under the content type of a form."""
    try:
        return kind.model_validate_json((await request.body()).strip() or b"{}")
    except ValidationError as error:
        first = error.errors()[0]
        example = kind(**{name: (f.examples or [])[0] for name, f in kind.model_fields.items()})
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise HTTPException(422, f"{cause}; a body is like {example.model_dump_json()}") from None


def _takes(kind: type[_Body]) -> dict[str, Any]:
    schema = kind.model_json_schema()
    content = {"application/json": {"schema": schema}}
    return {"requestBody": {"content": content, "required": "required" in schema}}


def command_routes(commands: Commands) -> APIRouter:
    pending: dict[int | str, dict[str, Any]] = {
        200: {"model": Command, "description": "Done."},
        202: {"model": Command, "description": "Still pending. Poll `Location`."},
    }
    responses = documented(_ERRORS) | pending
    router = APIRouter(prefix="/v1", tags=["commands"], dependencies=[BEARER], responses=responses)

    async def answer(command: Command, wait: float) -> Response:
        await commands.wait(command, wait)
        if command.state == "failed":
            return problem(503, command.error or "", **command.model_dump())
        if command.state == "pending":
            location = {"Location": f"/v1/commands/{command.id}"}
            return JSONResponse(command.model_dump(), 202, location)
        return JSONResponse(command.model_dump())

    @router.post("/checkpoints")
    async def checkpoint_now(wait: Wait = 30) -> Response:
        """Done once the checkpoint is durable."""
        return await answer(commands.checkpoint(), wait)

    @router.put("/checkpoints/{id}/pin")
    async def pin(id: str, wait: Wait = 30) -> Response:
        """Keep a checkpoint from being pruned."""
        return await answer(commands.pin(id, pinned=True), wait)

    @router.delete("/checkpoints/{id}/pin")
    async def unpin(id: str, wait: Wait = 30) -> Response:
        return await answer(commands.pin(id, pinned=False), wait)

    @router.post("/pause", openapi_extra=_takes(PauseBody))
    async def pause(request: Request, wait: Wait = 30) -> Response:
        """Stop all ranks at one step and take a checkpoint. `release` also frees the device."""
        return await answer(commands.pause((await _read(request, PauseBody)).release), wait)

    @router.post("/resume")
    async def resume(wait: Wait = 30) -> Response:
        return await answer(commands.resume(), wait)

    @router.post("/stop")
    async def stop(wait: Wait = 30) -> Response:
        """Take a checkpoint and exit with code 0. It clears a pause."""
        return await answer(commands.stop(), wait)

    @router.put("/lr", openapi_extra=_takes(ScaleBody))
    async def scale_lr(request: Request, wait: Wait = 30) -> Response:
        """Multiply the schedule from now on. It replaces any earlier scale."""
        return await answer(commands.scale_lr((await _read(request, ScaleBody)).scale), wait)

    @router.post("/evaluate")
    async def evaluate_now(wait: Wait = 30) -> Response:
        """Evaluate on the validation set at the current step, also while paused."""
        return await answer(commands.evaluate(), wait)

    @router.post("/rollback", openapi_extra=_takes(RollbackBody))
    async def rollback(request: Request, wait: Wait = 30) -> Response:
        """Go back to a checkpoint. All later checkpoints, metrics and decisions are given up."""
        target = (await _read(request, RollbackBody)).checkpoint
        return await answer(commands.rollback(target), wait)

    return router
