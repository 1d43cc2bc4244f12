"""Asks a server that speaks the OpenAI-compatible chat API."""

import argparse
import asyncio
import importlib
import json
import os
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

from warpfit._core.errors import ArgumentError, Error, summary
from warpfit._tools.write.prompt import Message

KEY_VARIABLE = "WARPFIT_API_KEY"
_MOST_BYTES = 4 << 20
# Code takes more tokens than prose, and a limit is better met early than late.
_CHARACTERS_A_TOKEN = 3


class Answer(NamedTuple):
    """Is a reply and its cost."""

    text: str
    tokens: int
    problem: str = ""  # why there is no text


def estimated_tokens(messages: list[Message]) -> int:
    """Guesses a request's size, since the server's tokenizer is not known."""
    return sum(len(each["content"]) for each in messages) // _CHARACTERS_A_TOKEN


def _without_openais_settings() -> Any:
    """The client would send their credentials and headers to this other address, or log them."""
    others = {name: x for name, x in os.environ.items() if not name.startswith("OPENAI_")}
    return mock.patch.dict(os.environ, others, clear=True)


class Chat:
    """Holds the address and the key. No text that it returns or raises has the key in it."""

    def __init__(self, url: str, model: str) -> None:
        """Takes the key out of the environment, so that no child process has it."""
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or "@" in parts.netloc or parts.query:
            raise ArgumentError(
                f"--url must be like http://localhost:8080/v1, with any key in {KEY_VARIABLE}"
            )
        self.url, self.model, self._key = url, model, os.environ.pop(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ArgumentError(f"{KEY_VARIABLE} has characters that a header cannot carry")

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Chat":
        """Makes the one that a command's flags name, or says at once what is missing."""
        if arguments.url is None or arguments.model is None:
            raise ArgumentError("name a chat server with --url and --model. There is no default")
        with _without_openais_settings():
            importlib.import_module("openai")
        return cls(arguments.url, arguments.model)

    def ask(self, messages: list[Message], most_tokens: int, seconds: float) -> Answer:
        """Returns the reply, or why none came. Raises Error if asking again would not help."""
        spent = estimated_tokens(messages)
        try:
            with _without_openais_settings():
                body = asyncio.run(asyncio.wait_for(self._post(messages, most_tokens), seconds))
        except asyncio.TimeoutError:
            return Answer("", spent + most_tokens, f"No reply came within {seconds:.0f} s.")
        try:
            reply = json.loads(body)
            text = self._without_key(reply["choices"][0]["message"]["content"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return Answer("", spent + most_tokens, "The reply is no chat completion with a text.")
        used = usage.get("total_tokens") if isinstance(usage := reply.get("usage"), dict) else None
        if not isinstance(used, int) or used <= 0:
            used = spent + len(text) // _CHARACTERS_A_TOKEN
        return Answer(text.encode(errors="replace").decode(), used)

    async def _post(self, messages: Any, most_tokens: int) -> bytes:
        import openai

        # A redirect would take the code to an address that the user has not named.
        transport = openai.DefaultAsyncHttpxClient(follow_redirects=False)
        client = openai.AsyncOpenAI(
            base_url=self.url, api_key=self._key or "none", timeout=None, http_client=transport
        )
        request = client.chat.completions.with_streaming_response.create(
            model=self.model, messages=messages, max_completion_tokens=most_tokens
        )
        body = b""
        try:
            async with client, request as response:
                async for piece in response.iter_bytes():
                    if len(body := body + piece) > _MOST_BYTES:
                        return b""
        except openai.OpenAIError as error:
            cause = self._without_key(f"{error} {error.__cause__ or ''}")
            raise Error(f"{self.url} does not answer as asked: {summary(Error(cause))!a}") from None
        except Exception:  # The transport's own, for a body that breaks off.
            return b""
        return body

    def _without_key(self, text: str) -> str:
        return text.replace(self._key or "\0", "[key]")
