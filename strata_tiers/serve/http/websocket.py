"""Version 4 has one WebSocket, /v1/realtime, for speech. Any other handshake gets the engine's refusal."""

from __future__ import annotations

import asyncio

import aiohttp
from starlette.responses import Response
from starlette.websockets import WebSocket

from .caller import Caller, without
from .upstream import Upstream


async def relay(upstream: Upstream, caller: Caller, client: WebSocket) -> bool:
    """Returns whether the engine accepted it."""
    target = upstream.target(client.scope)
    headers = [(name, value) for name, value in caller.headers if not name.startswith("sec-websocket")]
    try:
        engine = await upstream.session.ws_connect(
            target, headers=headers, protocols=client.scope["subprotocols"], max_msg_size=0
        )
    except aiohttp.WSServerHandshakeError:
        # The error does not have the body of the engine's answer, which is the same for a plain request.
        async with upstream.session.get(target, headers=headers, allow_redirects=False) as response:
            denial = Response(await response.read(), response.status)
            denial.raw_headers += without(caller.for_client(response.raw_headers), b"content-length")
        await client.send_denial_response(denial)
        return False
    async with engine:
        await client.accept(engine.protocol)
        directions = [asyncio.create_task(_upwards(client, engine)), asyncio.create_task(_downwards(engine, client))]
        try:
            await next(asyncio.as_completed(directions))
        finally:
            for task in directions:
                task.cancel()
    return True


async def _upwards(client: WebSocket, engine: aiohttp.ClientWebSocketResponse[bool]) -> None:
    while (message := await client.receive())["type"] == "websocket.receive":
        if message.get("text") is None:
            await engine.send_bytes(message["bytes"])
        else:
            await engine.send_str(message["text"])


async def _downwards(engine: aiohttp.ClientWebSocketResponse[bool], client: WebSocket) -> None:
    async for message in engine:
        if message.type is aiohttp.WSMsgType.TEXT:
            await client.send_text(message.data)
        elif message.type is aiohttp.WSMsgType.BINARY:
            await client.send_bytes(message.data)
    await client.close(engine.close_code or 1000)
