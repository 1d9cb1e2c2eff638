"""Offering functions as tools. A signature gives the schema and checks the arguments."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

Function = Callable[..., Awaitable[str]]


class ToolError(Exception):
    """A failure that the model reads, and may be able to correct."""


class Illustrated(str):
    """A tool's text, with PNG files to show after it."""

    images: list[bytes]

    def __new__(cls, text: str, images: list[bytes]) -> "Illustrated":
        made = super().__new__(cls, text)
        made.images = images
        return made


class Tool:
    def __init__(self, function: Function) -> None:
        self.name, self._function = function.__name__, function
        self.description = " ".join(str(function.__doc__).split())
        fields: list[Any] = [
            (one.name, one.annotation, msgspec.NODEFAULT if one.default is one.empty else one.default)
            for one in inspect.signature(function).parameters.values()
        ]
        self._arguments = msgspec.defstruct(self.name, fields)

    def schema(self) -> dict[str, Any]:
        _, components = msgspec.json.schema_components([self._arguments])
        return {key: value for key, value in components[self.name].items() if key != "title"}

    async def call(self, arguments: object) -> str:
        try:
            checked = msgspec.convert(arguments, self._arguments, strict=False)  # Models often quote a number.
        except (msgspec.ValidationError, UnicodeError) as error:
            raise ToolError(f"The arguments are wrong: {error}") from None
        return await self._function(**msgspec.structs.asdict(checked))
