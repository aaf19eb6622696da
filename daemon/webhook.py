"""Tells a URL of the user's that the run has finished, failed or been preempted."""

import asyncio
import logging
from typing import Any

import httpx

log = logging.getLogger("traind")

_TRY_SECONDS = 3.0
_DELAYS = (0.0, 0.5, 1.0)


async def call_webhook(url: str, outcome: str, node: str, status: dict[str, Any]) -> None:
    """Post the outcome, with a few tries. The URL may be a secret, so no message quotes it."""
    error = status.get("last_error") if outcome == "failed" else None
    text = f"traind run {status.get('run_id')} on {node}: {outcome} at step {status.get('step')}"
    body = {"event": outcome, "node": node, "text": text, "error": error, "status": status}
    for delay in _DELAYS:
        await asyncio.sleep(delay)
        try:
            async with httpx.AsyncClient() as client:
                response = await asyncio.wait_for(client.post(url, json=body), _TRY_SECONDS)
        except Exception as failure:  # even an odd proxy variable must not change the exit code
            cause = type(failure).__name__
            continue
        if response.is_success:
            return
        cause = f"it answered {response.status_code}"
    log.warning("api.webhook was not told that the run is %s: %s", outcome, cause)
