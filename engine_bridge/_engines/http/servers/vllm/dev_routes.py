"""Weight updates, sleep and cache resets, through the routes of `VLLM_SERVER_DEV_MODE=1`."""

import dataclasses
import re
from pathlib import Path

from promptwire.engine_bridge._engines.http import replies as read
from promptwire.engine_bridge._engines.http.client import Client
from promptwire.engine_bridge._engines.http.errors import MissingRouteError
from promptwire.engine_bridge._engines.http.replies import Json
from promptwire.inputs import EngineError, UnsupportedError

_FIRST_LABEL = "default"


async def keeps_old_tied_head(client: Client) -> bool:
    """On a CPU, vLLM before 0.35 does not renew its packed copy of a head that is tied."""
    try:
        version = read.required(await client.query("/version"), "version", str)
    except MissingRouteError:
        return False
    found = re.match(r"0\.(\d+)", version)
    return found is not None and int(found[1]) < 35 and _is_on_cpu(await _config_of(client))


async def _config_of(client: Client) -> Json:
    return read.required(await client.ask("/server_info?config_format=json"), "vllm_config", dict)


def _is_on_cpu(config: Json) -> bool:
    return read.optional(read.required(config, "device_config", dict), "device", str) == "cpu"


@dataclasses.dataclass
class DevRoutes:
    """The optional methods of a `Server`, for vLLM."""

    client: Client

    async def weights_label(self) -> str | None:
        label = read.required(await self.client.ask("/weight_info"), "weight_version", str)
        return None if label == _FIRST_LABEL else label

    async def pause(self) -> None:
        # Clearing also drops the KV cache of the running requests, which is computed again later.
        await self.client.command("/pause?mode=keep&clear_cache=true")

    async def load_weights(self, folder: Path, label: str) -> None:
        # If loading fails, the old label must not stay on weights that are partly new.
        await self._set_label(f"loading {label}")
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self.client.command("/collective_rpc", call)
        await self._set_label(label)

    async def resume(self) -> None:
        await self.client.command("/resume")

    async def sleep(self) -> None:
        config = await _config_of(self.client)
        model = read.required(config, "model_config", dict)
        # A CPU server has no device memory to free, and does not take the flag.
        if not _is_on_cpu(config) and not read.optional(model, "enable_sleep_mode", bool):
            raise UnsupportedError(
                f"{self.client.url} would keep its memory while it sleeps; "
                "start it with --enable-sleep-mode"
            )
        await self.client.command("/sleep?level=1&mode=keep")

    async def wake(self) -> None:
        await self.client.command("/wake_up")

    async def reset_cache(self) -> None:
        # Without the parameter, any other client's request would make the reset fail.
        reply = await self.client.command("/reset_prefix_cache?reset_running_requests=true")
        if not read.required(reply, "success", bool):
            raise EngineError(f"{self.client.url} could not reset its prefix cache; try again")
        await self.client.command("/reset_mm_cache")
        await self.client.command("/reset_encoder_cache")

    async def _set_label(self, label: str) -> None:
        await self.client.command("/update_weight_version", {"new_version": label})
