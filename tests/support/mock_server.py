"""A stand-in for vLLM's or llama.cpp's server on loopback, which fails on demand.

Its "model" is `continuation`. Each streamed request is answered by the next behaviour in `script`,
and in the ordinary way once that is empty.
"""

import asyncio
import json
from contextlib import suppress

from support.models import SMOLLM


def continuation(prompt, count):
    """The ids that follow a prompt. Each depends on the whole context."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(1000 + sum(ids) % 9973)
    return ids[len(prompt) :]


class Exchange:
    """One request, and the means to answer it."""

    def __init__(self, kind, path, headers, body, reader, writer):
        self.kind, self.headers, self.body = kind, headers, body
        self.path, _, self.query = path.partition("?")
        self._reader, self._writer = reader, writer

    async def raw(self, data):
        self._writer.write(data)
        await self._writer.drain()

    async def answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        await self._head(
            status, content_type="application/json", content_length=len(data), **headers
        )
        await self.raw(data)

    async def begin(self):
        await self._head(200, content_type="text/event-stream", transfer_encoding="chunked")

    async def chunk(self, data):
        await self.raw(b"%x\r\n%s\r\n" % (len(data), data))

    async def event(self, value):
        await self.chunk(b"data: %s\n\n" % json.dumps(value).encode())

    async def end(self):
        await self.chunk(b"")

    async def until_closed(self):
        await self._reader.read()

    def events(self):
        """The events of the right reply."""
        prompt = self.body["prompt"]
        if self.kind == "llamacpp":
            ids = continuation(prompt, self.body["n_predict"])
            counts = {"tokens_evaluated": len(prompt), "timings": {"cache_n": 0}}
            return [
                {"tokens": [token], "stop": False, "tokens_predicted": i + 1} | counts
                for i, token in enumerate(ids)
            ] + [{"tokens": [], "stop": True, "tokens_predicted": len(ids)} | counts]
        choices = [
            {"token_ids": [token], "logprobs": {"top_logprobs": [{f"token_id:{token}": -1.5}]}}
            for token in continuation(prompt, self.body["max_tokens"])
        ]
        choices[0]["prompt_token_ids"] = prompt
        choices[-1]["finish_reason"] = "length"
        return [{"choices": [choice]} for choice in choices] + [{"choices": [], "usage": {}}]

    async def tokens(self, count=None):
        """Begin the stream, and send that many of its events."""
        await self.begin()
        for event in self.events()[:count]:
            if self.kind == "llamacpp" and self.body["n_probs"] and event["tokens"]:
                entry = {"id": event["tokens"][0], "logprob": -1.5, "top_logprobs": []}
                event["completion_probabilities"] = [entry]
            await self.event(event)

    async def _head(self, status, **headers):
        lines = [f"HTTP/1.1 {status} Mock", "connection: close"]
        lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
        await self.raw("\r\n".join([*lines, "", ""]).encode())


async def ordinary(exchange):
    await exchange.tokens()
    await exchange.end()


def status(code, message="it went wrong", **headers):
    return lambda exchange: exchange.answer({"error": {"message": message}}, code, **headers)


def cut(after):
    """The connection drops after that many tokens."""
    return lambda exchange: exchange.tokens(after)


def stall(after):
    async def behave(exchange):
        await exchange.tokens(after)
        await exchange.until_closed()

    return behave


def send(data, after=0):
    """Some tokens, then an event or raw bytes, then a clean end."""

    async def behave(exchange):
        await exchange.tokens(after)
        if data is not None:
            await (exchange.chunk(data) if isinstance(data, bytes) else exchange.event(data))
        await exchange.end()

    return behave


class MockServer:
    def __init__(self, tokenizer, kind="vllm", *, script=(), routes=(), dev_mode=False, **card):
        self.tokenizer = tokenizer
        self.kind = kind
        self.script = list(script)
        self.routes = dict(routes)
        """Behaviours by path, in place of the usual answers."""
        self.card = {
            "id": SMOLLM,
            "owned_by": kind,
            "max_model_len": 2048,
            "meta": {"n_vocab": 49152, "n_embd": 576},
        } | card
        self.other_cards = []
        self.dev_mode = dev_mode
        """Whether it has vLLM's routes for new weights and sleep."""
        self.label = "default"
        self.is_paused = False
        self.seen = []
        """Every request."""
        self.streams = []
        """The bodies of the streamed ones."""
        self.open_streams = 0
        self.port = 0
        self._handlers = set()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def open_connections(self):
        return len(self._handlers)

    async def start(self):
        self._listener = await asyncio.start_server(self._handle, "127.0.0.1", self.port)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def kill(self):
        self._listener.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)

    async def _handle(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        try:
            with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
                data = await reader.readexactly(int(headers.get("content-length", 0)))
                body = json.loads(data) if data else {}
                exchange = Exchange(self.kind, first.split()[1], headers, body, reader, writer)
                self.seen.append(exchange)
                await self._route(exchange)
        finally:
            writer.close()
            self._handlers.discard(asyncio.current_task())

    async def _route(self, exchange):
        if exchange.body.get("stream"):
            self.streams.append(exchange.body)
            self.open_streams += 1
            try:
                await (self.script.pop(0) if self.script else ordinary)(exchange)
            finally:
                self.open_streams -= 1
        else:
            await self.routes.get(exchange.path, self.usual)(exchange)

    async def usual(self, exchange):
        body = exchange.body
        match exchange.path:
            case "/v1/models":
                await exchange.answer({"data": [self.card, *self.other_cards]})
            case "/props":
                settings = {"n_ctx": self.card["max_model_len"]}
                await exchange.answer({"default_generation_settings": settings, "total_slots": 2})
            case "/tokenize":
                text = body.get("prompt") or body["content"]
                ids = self.tokenizer.encode(text, add_special_tokens=False)
                await exchange.answer({"tokens": ids})
            case "/detokenize":
                text = self.tokenizer.decode(body["tokens"])
                await exchange.answer({"prompt": text, "content": text})
            case "/completion":
                await exchange.answer({"tokens": continuation(body["prompt"], body["n_predict"])})
            case "/v1/completions" if "prompt_embeds" in body:
                await status(400, "needs --enable-prompt-embeds")(exchange)
            case "/v1/completions" if body["logprobs"] > 20:
                await status(400, "greater than max allowed: 20")(exchange)
            case "/v1/completions":
                await exchange.answer(exchange.events()[0])
            case _ if self.dev_mode:
                await exchange.answer(self._control(exchange))
            case _:
                await exchange.answer({"detail": "Not Found"}, 404)

    def _control(self, exchange):
        match exchange.path:
            case "/pause" | "/sleep" | "/resume" | "/wake_up":
                self.is_paused = exchange.path in ("/pause", "/sleep")
            case "/update_weight_version":
                self.label = exchange.body["new_version"]
            case "/server_info":
                config = {"device_config": {"device": "cpu"}, "model_config": {}}
                return {"vllm_config": config}
        return {"is_paused": self.is_paused, "weight_version": self.label, "success": True}


async def until(condition):
    """Wait for something that another task brings about."""
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
