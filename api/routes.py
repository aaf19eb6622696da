"""The REST API. It answers from the daemon's own state, so a busy or dead rank cannot slow it."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, ValidationError

from traind import __version__
from traind.api.history_json import history_json
from traind.api.problems import documented, install_handlers, problem
from traind.api.views import Checkpoints, LearningRates, MetricHistory, Probes, ProbeSteps, Views
from traind.daemon.commands import Command, Commands
from traind.daemon.run import Run
from traind.daemon.status import Number, Status, live_status

_LARGEST_STEP = 2**62
_BEARER = Depends(HTTPBearer(auto_error=False))  # for the docs; `Guard` does the checking

Wait = Annotated[
    float, Query(ge=0, le=3600, description="Seconds to wait for the effect before answering 202.")
]


class Health(BaseModel):
    run_id: str
    state: str


class PauseBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    release: bool = False


def create_app(run: Run, commands: Commands) -> FastAPI:
    app = FastAPI(
        title="traind",
        version=__version__,
        description="See and steer a training run. The bearer token is in `RUN_DIR/token`.",
        redoc_url=None,
    )
    install_handlers(app)
    app.include_router(_health_routes(run))
    app.include_router(_reading_routes(Views(run.records, lambda: live_status(run)), commands))
    app.include_router(_command_routes(commands))
    return app


def _health_routes(run: Run) -> APIRouter:
    router = APIRouter(tags=["health"])

    @router.get("/healthz")
    async def alive() -> Health:
        """The daemon is alive."""
        return Health(run_id=run.records.run_id, state=run.state)

    @router.get("/readyz", responses=documented({503: "The run is ending."}))
    async def ready() -> Health:
        """The daemon takes commands, as it does while paused or recovering."""
        if run.leaving or run.outcome:
            raise HTTPException(503, f"the run is {run.state}")
        return await alive()

    return router


def _reading_routes(views: Views, commands: Commands) -> APIRouter:
    errors = {401: "Beyond loopback, reading needs the token.", 422: "A parameter is invalid."}
    router = APIRouter(
        prefix="/v1", tags=["read"], dependencies=[_BEARER], responses=documented(errors)
    )

    @router.get("/status")
    async def status() -> Status:
        return views.status()

    @router.get("/lr")
    async def learning_rates() -> LearningRates:
        """By optimizer name, in group order, as the next step will use them."""
        return views.lr()

    @router.get("/metrics")
    async def latest_metrics() -> dict[str, Number]:
        """The latest value of each metric."""
        return views.status().metrics

    @router.get("/metrics/history", response_model=MetricHistory)
    async def metric_history(
        name: Annotated[str, Query(min_length=1)],
        since_step: Annotated[int, Query(ge=-1, le=_LARGEST_STEP)] = -1,
        max_points: Annotated[int | None, Query(ge=1)] = None,
    ) -> Response:
        """The points after `since_step`. `max_points` thins them out, and keeps the extremes."""
        history = views.records.history
        selection = await history.select(name, since_step, max_points)
        return StreamingResponse(history_json(history, selection), media_type="application/json")

    @router.get("/checkpoints")
    async def checkpoints() -> Checkpoints:
        """Newest first."""
        return views.checkpoints()

    @router.get("/probes")
    async def probe_steps() -> ProbeSteps:
        """The steps that have probes."""
        return await views.probe_steps()

    @router.get("/probes/{step}", responses=documented({404: "That step has no probes."}))
    async def probes(step: int) -> Probes:
        """Images are PNG and videos GIF, both in base64."""
        if not (found := await views.probes(step)).probes:
            raise HTTPException(404, f"there are no probes at step {step}")
        return found

    @router.get("/commands/{id}", responses=documented({404: "No such command."}))
    async def command(id: str) -> Command:
        if (found := commands.find(id)) is None:
            raise HTTPException(404, "this daemon has had no command with that id")
        return found

    return router


def _command_routes(commands: Commands) -> APIRouter:
    errors = {
        401: "The token is missing or wrong.",
        409: "The command makes no sense in the run's state.",
        422: "A parameter or the body is invalid.",
        503: "The command failed. The problem also has the members of its record.",
    }
    pending: dict[int | str, dict[str, Any]] = {
        202: {"model": Command, "description": "Still pending. Poll `Location`."}
    }
    router = APIRouter(
        prefix="/v1",
        tags=["commands"],
        dependencies=[_BEARER],
        responses=documented(errors) | pending,
    )

    async def answer(command: Command, wait: float) -> Response:
        await commands.wait(command, wait)
        if command.state == "failed":
            return problem(503, command.error or "", **command.model_dump())
        if command.state == "pending":
            return JSONResponse(
                command.model_dump(), 202, {"Location": f"/v1/commands/{command.id}"}
            )
        return JSONResponse(command.model_dump())

    @router.post("/checkpoints", response_model=Command)
    async def checkpoint_now(wait: Wait = 30) -> Response:
        """Done once the checkpoint is durable."""
        return await answer(commands.checkpoint(), wait)

    body = {"content": {"application/json": {"schema": PauseBody.model_json_schema()}}}

    @router.post("/pause", response_model=Command, openapi_extra={"requestBody": body})
    async def pause(request: Request, wait: Wait = 30) -> Response:
        """Stop all ranks at one step and take a checkpoint. `release` also frees the device."""
        # Read by hand, because `curl -d` sends JSON under the content type of a form.
        try:
            options = PauseBody.model_validate_json((await request.body()).strip() or b"{}")
        except ValidationError as error:
            cause = f'{error.errors()[0]["msg"]}; the body is {{"release": true}} or nothing'
            raise HTTPException(422, cause) from None
        return await answer(commands.pause(options.release), wait)

    @router.post("/resume", response_model=Command)
    async def resume(wait: Wait = 30) -> Response:
        return await answer(commands.resume(), wait)

    @router.post("/stop", response_model=Command)
    async def stop(wait: Wait = 30) -> Response:
        """Take a checkpoint and exit with code 0. It clears a pause."""
        return await answer(commands.stop(), wait)

    return router
