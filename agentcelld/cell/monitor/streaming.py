"""Sending the output of a command or a step to the client as it comes."""

import codecs
from collections.abc import Callable

from msgspec import UNSET

from agentcelld.protocol import jsonrpc
from agentcelld.protocol.messages import Encoding, Output, encode_data


class OutputSender:
    def __init__(self, call: jsonrpc.Call, encoding: Encoding, post: Callable[[bytes], None]) -> None:
        self._call, self._encoding, self._post = call, encoding, post
        self._undecoded = [b"", b""]

    def send(self, index: int, chunk: bytes) -> None:
        """Send a chunk of stdout or stderr. An empty one ends the stream."""
        if self._encoding == "text":
            data = self._undecoded[index] + chunk
            text, used = codecs.utf_8_decode(data, "replace", not chunk)
            self._undecoded[index] = data[used:]
        else:
            text = encode_data(chunk, "base64")
        if text and self._call.id is not UNSET:
            self._post(jsonrpc.request("exec.output", Output(self._call.id, "stderr" if index else "stdout", text)))
