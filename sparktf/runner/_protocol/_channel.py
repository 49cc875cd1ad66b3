"""Any process: signed JSON messages over TCP. Nothing is read before its signature is checked."""

from __future__ import annotations

import contextlib
import hmac
import json
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from sparktf._platform import addresses

Message = dict[str, Any]
#: Starts a line of a child's output that says whose lines follow, such as "trial 3".
LABEL_MARK = "\x00sparktf-label "
_HANDSHAKE_SECONDS = 10.0
_MAX_BYTES = 8 << 20


class Channel:
    """Both ends prove that they know the secret. A message cannot be forged or replayed."""

    def __init__(self, connection: socket.socket, secret: bytes, is_server: bool) -> None:
        self._socket = connection
        self._lock = threading.Lock()
        self._sent = self._received = 0
        try:
            connection.settimeout(_HANDSHAKE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            mine = secrets.token_bytes(16)
            connection.sendall(mine)
            theirs = self._read(16)
            sides = (b"server", b"client") if is_server else (b"client", b"server")
            self._send_key = hmac.digest(secret, sides[0] + mine + theirs, "sha256")
            self._receive_key = hmac.digest(secret, sides[1] + theirs + mine, "sha256")
            self.send({})
            self.receive(limit=2)
        except OSError:
            connection.close()
            raise

    @classmethod
    def connect(cls, address: tuple[str, int], secret: bytes, timeout: float) -> Channel:
        place = (addresses.bare(address[0]), address[1])
        return cls(socket.create_connection(place, timeout), secret, is_server=False)

    @property
    def own_host(self) -> str:
        return self._socket.getsockname()[0]

    def send(self, message: Message) -> None:
        body = json.dumps(message).encode()
        with self._lock:
            signature = _sign(self._send_key, self._sent, body)
            self._sent += 1
            self._socket.sendall(struct.pack("!I", len(body)) + signature + body)

    def receive(self, limit: int = _MAX_BYTES, patient: bool = False) -> Message:
        """The next message. `patient` waits until one comes or the channel closes."""
        (size,) = struct.unpack("!I", self._read(4, patient))
        if size > limit:
            raise ConnectionError("the message is too long")
        signature, body = self._read(32, patient), self._read(size, patient)
        if not hmac.compare_digest(signature, _sign(self._receive_key, self._received, body)):
            raise ConnectionError("the peer does not know this run's secret")
        self._received += 1
        return json.loads(body)

    def listen(self, handle: Callable[[Message], None]) -> None:
        """Pass on each message, until the channel closes."""
        with contextlib.suppress(OSError):
            while True:
                handle(self.receive(patient=True))

    def _read(self, size: int, patient: bool = False) -> bytes:
        data = bytearray()
        while len(data) < size:
            try:
                part = self._socket.recv(size - len(data))
            except TimeoutError:
                if patient:
                    continue
                raise
            if not part:
                raise ConnectionError("the peer closed the connection")
            data += part
        return bytes(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def _sign(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, struct.pack("!Q", number) + body, "sha256")


class Server:
    """Listens on one address, and serves each authenticated peer in a thread."""

    def __init__(self, host: str, secret: bytes, serve: Callable[[Channel], None]) -> None:
        try:
            family, *_, address = socket.getaddrinfo(addresses.bare(host), 0)[0]
            self._socket = socket.create_server(address[:2], family=family, backlog=1024)
        except OSError:  # the name that others use for this host is not one of its own addresses
            self._socket = addresses.listen_everywhere(1024)
        self.port: int = self._socket.getsockname()[1]
        self._secret, self._serve = secret, serve
        self._peers: dict[Channel, threading.Thread] = {}
        threading.Thread(target=self._accept, daemon=True, name="sparktf-accept").start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._socket.accept()
                threading.Thread(target=self._greet, args=(connection,), daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        try:
            channel = Channel(connection, self._secret, is_server=True)
        except OSError:
            return
        self._peers[channel] = threading.current_thread()
        try:
            self._serve(channel)
        finally:
            channel.close()
            del self._peers[channel]

    def close(self, linger: float = 0.0) -> None:
        """Stop listening. Peers get `linger` seconds to finish what they are sending."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        for channel, thread in list(self._peers.items()):
            thread.join(linger)
            linger = 0.0 if thread.is_alive() else linger
            channel.close()
