"""Exponential backoff between the attempts of a request or a connection."""

import asyncio
import logging
import random

from promptwire.engine_bridge._engines.http.errors import RetryableError
from promptwire.engine_bridge._engines.http.options import ServerOptions
from promptwire.inputs import EngineError

logger = logging.getLogger("promptwire")

_MAX_DELAY = 60.0


async def wait_or_give_up(options: ServerOptions, retries: int, error: RetryableError) -> None:
    """Sleep before the next attempt, or raise `EngineError` if `retries` has reached the limit."""
    if retries >= options.max_retries:
        attempts = f" (tried {retries + 1} times)" if retries else ""
        raise EngineError(f"{error}{attempts}") from None
    delay = back_off(options.retry_delay, retries, error)
    logger.info("trying again in %.1f s: %s", delay, error)
    await asyncio.sleep(delay)


def back_off(first_delay: float, retries: int, error: RetryableError) -> float:
    """The seconds to wait. Jitter keeps the requests of a batch from all retrying at once."""
    delay = first_delay * 2.0 ** min(retries, 32) * random.uniform(1.0, 1.5)
    return min(max(delay, error.retry_after), _MAX_DELAY)
