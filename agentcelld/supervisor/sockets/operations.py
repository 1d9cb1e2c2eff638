"""`connect` and the calls that send, each as a series of short steps.

No descriptor is kept from one step to the next, so a call that waits costs the monitor none.
"""

import _socket
import errno
import os
import struct

from agentcelld.kernel import ptrace
from agentcelld.kernel.interrupts import holding, interrupting
from agentcelld.kernel.libc import syscall
from agentcelld.supervisor.notification import Notification, signed
from agentcelld.supervisor.paths.lookup import fail
from agentcelld.supervisor.sockets import messages
from agentcelld.supervisor.sockets.destinations import Destinations
from agentcelld.supervisor.sockets.messages import Message

_FLAGS_AT = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
_ENTRY, _LENGTH_AT = 8, 7  # of `struct mmsghdr`, in words
_CHUNK, _LONGEST_DATAGRAM = 2**18, 2**23
_MESSAGES_A_STEP = 16


class Blocked(Exception):
    """The call has to wait. `code` is its errno if the socket's timeout passes first."""

    def __init__(self, code: int) -> None:
        self.code = code


class Operation:
    def __init__(self, call: Notification, destinations: Destinations) -> None:
        self.call, self._destinations = call, destinations
        self.result = 0  # so far. Once it is not zero, the call returns it in place of any error.
        self.raises_sigpipe = False

    def step(self, sock: _socket.socket) -> bool:
        """Do some of the work, and return whether that was all."""
        raise NotImplementedError


class Connect(Operation):
    def step(self, sock: _socket.socket) -> bool:
        """A blocking `connect` that is interrupted can be made again, and then goes on where it was."""
        with holding() as held:
            address = self._destinations.pin(
                self.call, sock, messages.read_address(self.call, *self.call.args[1:3]), held
            )
            try:
                with interrupting():
                    syscall("connect", sock.fileno(), address, len(address))
            except InterruptedError:
                raise Blocked(errno.EAGAIN if sock.family == _socket.AF_UNIX else errno.EINPROGRESS) from None
        return True


class Send(Operation):
    def __init__(self, call: Notification, destinations: Destinations) -> None:
        super().__init__(call, destinations)
        self._flags = signed(call.args[_FLAGS_AT[call.name]])
        self._count = min(call.args[2] % 2**32, messages.MOST_PARTS) if call.name == "sendmmsg" else 1
        self._index = self._sent = 0  # the present message, and how much of it has gone

    def step(self, sock: _socket.socket) -> bool:
        try:
            for _ in range(min(self._count - self._index, _MESSAGES_A_STEP)):
                if not self._send_more(sock, self._message()):
                    break
                self._index, self._sent = self._index + 1, 0
        except BlockingIOError as error:
            if self._flags & _socket.MSG_DONTWAIT or not os.get_blocking(sock.fileno()):
                raise
            self._flags &= ~_socket.MSG_FASTOPEN  # The connection is under way.
            raise Blocked(error.errno or errno.EAGAIN) from None
        except BrokenPipeError:
            is_silent = self._flags & _socket.MSG_NOSIGNAL or self._sent
            self.raises_sigpipe = sock.type == _socket.SOCK_STREAM and not is_silent
            raise
        return self._index == self._count

    def _message(self) -> Message:
        call, args = self.call, self.call.args
        if call.name == "sendto":
            return Message(messages.read_address(call, args[4], args[5]) if args[4] else b"", [(args[1], args[2])], b"")
        return messages.read_message(call, args[1] + self._index * _ENTRY * call.word)

    def _send_more(self, sock: _socket.socket, message: Message) -> bool:
        """Send a datagram or the next chunk of a stream, and return whether the message is complete."""
        call, left = self.call, max(message.size - self._sent, 0)
        size = min(left, _CHUNK) if sock.type == _socket.SOCK_STREAM else left
        if size > _LONGEST_DATAGRAM:
            raise fail(errno.EMSGSIZE)
        flags = self._flags if size == left else self._flags & ~_socket.MSG_OOB
        with holding() as held:
            address = message.address
            if sock.type == _socket.SOCK_DGRAM:  # No other type of unix socket looks an address up here.
                address = self._destinations.pin(call, sock, address, held)
            control = b"" if self._sent else messages.translate_control(call, message.control, held)
            sent = messages.send(
                call, sock, address, messages.read_data(call, message, self._sent, size), control, flags
            )
        self._flags &= ~_socket.MSG_FASTOPEN
        self._sent += sent
        if call.name == "sendmmsg":
            length_at = call.args[1] + (self._index * _ENTRY + _LENGTH_AT) * call.word
            ptrace.write(call.thread, length_at, struct.pack("I", self._sent))
        self.result = self._index + 1 if call.name == "sendmmsg" else self._sent
        if sent < size:
            raise fail(errno.EAGAIN)
        return sent == left
