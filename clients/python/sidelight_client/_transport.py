"""Requests to one of several aggregators, and their retries."""

import codecs
import json
import logging
import random
import re
import ssl
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlencode, urlsplit

Json = dict[str, Any]
File = str | PathLike[str]

DEFAULT_PORT = 7450
CONNECT_SECONDS = 5.0
# An aggregator writes to a quiet stream every 15 s, and keeps a call in its queue for at most 30 s.
SILENCE_SECONDS = 45.0
FIRST_PAUSE_SECONDS = 0.1
MAX_PAUSE_SECONDS = 2.0
RETRIED_CODES = {"UNAVAILABLE", "RESOURCE_EXHAUSTED"}
PROXY_CODES = {429: "RESOURCE_EXHAUSTED", 502: "UNAVAILABLE", 503: "UNAVAILABLE", 504: "UNAVAILABLE"}

log = logging.getLogger("sidelight_client")


class SidelightError(Exception):
    """Any failure of a call. `code` is the name of a gRPC code, such as `NOT_FOUND`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Transport:
    """It uses http.client, which follows no redirect and no proxy, so a token goes only to `addresses`."""

    def __init__(
        self,
        addresses: str | Sequence[str],
        token: str | None,
        token_file: File | None,
        tls: ssl.SSLContext | None,
        retry_seconds: float,
    ) -> None:
        texts = addresses.split(",") if isinstance(addresses, str) else addresses
        self.addresses = [_parse_address(text.strip()) for text in texts or [""]]
        schemes = {address.scheme for address in self.addresses}
        if tls and "http" in schemes:
            raise invalid("TLS is set up, but an address is not encrypted; write it with https://")
        self._tls = tls or (ssl.create_default_context() if "https" in schemes else None)
        self._token, self._token_file = token, token_file
        self.retry_seconds = retry_seconds
        # The index of the address that the next call tries first.
        self.preferred = 0
        self._authorization()

    def call(self, path: str, query: Callable[[], Json], wait_seconds: float = 0) -> Json:
        """Gives a route's answer, which the aggregator may hold back for `wait_seconds`."""
        retry = Retry(self, wait_seconds)
        while True:
            try:
                with self._open(retry.address, path, query(), {}, wait_seconds) as reply:
                    return _parse(reply.read())
            except (OSError, HTTPException, SidelightError) as failure:
                retry.pause(failure)

    def stream(self, path: str, query: Json, *, may_end: bool = False) -> Generator[Json, None, None]:
        """Gives a route's server-sent events. After a break it goes on from the last whole one."""
        retry, last_id = Retry(self), ""
        while True:
            headers = {"Last-Event-ID": last_id} if last_id else {}
            lasted = 0.0
            try:
                with self._open(retry.address, path, query, headers) as reply:
                    if reply.headers.get_content_type() != "text/event-stream":
                        raise _not_an_aggregator()
                    began = time.monotonic()
                    for event_id, response in _events(reply):
                        lasted = time.monotonic() - began
                        # Connecting is no progress, or a stream that always breaks would be tried for ever.
                        if event_id not in ("", last_id):
                            retry.reset()
                        last_id = event_id or last_id
                        if response is not None:
                            yield response
                if may_end:
                    return
                raise ConnectionError("the stream closed before its end")
            except (OSError, HTTPException, SidelightError) as failure:
                retry.credit(lasted, is_refused=isinstance(failure, SidelightError))
                retry.pause(failure)

    @contextmanager
    def _open(
        self, address: SplitResult, path: str, query: Json, headers: dict[str, str], wait_seconds: float = 0
    ) -> Iterator[HTTPResponse]:
        headers = headers | self._authorization()
        connection = (
            HTTPSConnection(address.netloc, timeout=CONNECT_SECONDS, context=self._tls)
            if address.scheme == "https"
            else HTTPConnection(address.netloc, timeout=CONNECT_SECONDS)
        )
        with closing(connection):
            connection.connect()
            connection.sock.settimeout(wait_seconds + SILENCE_SECONDS)
            connection.request("GET", f"{address.path}{path}?{_encode(query)}", headers=headers)
            with connection.getresponse() as reply:
                if reply.status != HTTPStatus.OK:
                    raise _refusal(reply.status, reply.read())
                yield reply

    def _authorization(self) -> dict[str, str]:
        token = self._token if self._token_file is None else _read_token(self._token_file)
        if token is None:
            return {}
        token = token.strip().removeprefix("Bearer ")
        if not re.fullmatch("[!-~]+", token):
            where = self._token_file or "the token"
            raise invalid(f"{where} must hold one word of ASCII; copy it again from `sidelight token`")
        return {"Authorization": f"Bearer {token}"}


class Retry:
    """One call's way round the addresses. It pauses or gives up only after a whole round has failed."""

    def __init__(self, transport: Transport, wait_seconds: float = 0) -> None:
        self._transport = transport
        self._index = transport.preferred
        self._waits_until = time.monotonic() + wait_seconds
        self.reset()

    @property
    def address(self) -> SplitResult:
        return self._transport.addresses[self._index]

    def reset(self) -> None:
        self._refused_by: set[int] = set()
        self._renew()

    def _renew(self) -> None:
        self._failures = 0
        self._longest_pause = FIRST_PAUSE_SECONDS

    def credit(self, lasted: float, *, is_refused: bool) -> None:
        """Renews the time for retries if a stream still showed life after `lasted` seconds.

        An aggregator keeps a stream alive while it waits for a lost agent, and then refuses it. So a short
        stream that is refused counts only once for each address.
        """
        if lasted > SILENCE_SECONDS:
            self.reset()
        elif lasted > min(self._transport.retry_seconds / 2, SILENCE_SECONDS / 5):
            if not is_refused or self._index not in self._refused_by:
                self._renew()
            if is_refused:
                self._refused_by.add(self._index)

    def pause(self, failure: Exception) -> None:
        """Returns when it is time for the next attempt, and raises an error if there is to be none."""
        transport, url, now = self._transport, self.address.geturl(), time.monotonic()
        if isinstance(failure, ssl.SSLCertVerificationError):
            raise SidelightError(
                "UNAUTHENTICATED",
                f"the certificate of {url} is not trusted ({failure.verify_message}); "
                "give its authority as ca_file, and use a name that it is made out to",
            ) from failure
        if not isinstance(failure, SidelightError):
            failure = SidelightError("UNAVAILABLE", f"{type(failure).__name__}: {failure}")
        if failure.code not in RETRIED_CODES:
            raise SidelightError(failure.code, f"{url}: {failure.message}") from None
        if self._failures == 0:
            self._give_up_at = max(now, self._waits_until) + transport.retry_seconds
        self._failures += 1
        count = len(transport.addresses)
        self._index = transport.preferred = (self._index + 1) % count
        ends_round = self._failures % count == 0
        if ends_round and now >= self._give_up_at:
            raise SidelightError(
                failure.code,
                f"gave up after attempt {self._failures}, at {url}: {failure.message}; check that the "
                "aggregator runs there and whether it needs https://, or raise retry_seconds",
            ) from None
        if self._failures <= count:
            log.warning("Sidelight at %s failed, trying again: %s", url, failure.message)
        if ends_round:
            time.sleep(self._longest_pause * random.uniform(0.5, 1))
            self._longest_pause = min(2 * self._longest_pause, MAX_PAUSE_SECONDS)


def invalid(message: str) -> SidelightError:
    return SidelightError("INVALID_ARGUMENT", message)


def _parse_address(text: str) -> SplitResult:
    try:
        url = urlsplit(text.rstrip("/") if "://" in text else f"http://{text}")
        if url.port is None and "://" not in text:
            url = url._replace(netloc=f"{url.netloc}:{DEFAULT_PORT}")
        is_plain = re.fullmatch("[!-~]+", text) and not re.search("[@?#]", text)
        if url.scheme in ("http", "https") and url.hostname and is_plain:
            return url
    except ValueError:
        pass
    # It is not quoted, since it may hold a password.
    raise invalid("an address is not valid; write it like https://monitor:7450, with no user or query")


def _read_token(path: File) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise invalid(f"{path}: {error.strerror}; check the path, and that this user may read it") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = data.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines()
    return "\n".join(line for line in lines if not line.lstrip().startswith("#"))


def _encode(query: Json) -> str:
    def text(value: object) -> object:
        if isinstance(value, bool):
            return str(value).lower()
        return value.timestamp() if isinstance(value, datetime) else value

    pairs = [
        (name, text(value))
        for name, values in query.items()
        for value in (values if isinstance(values, list | tuple | set | frozenset) else [values])
        if value is not None
    ]
    return urlencode(pairs, errors="replace")


def _lines(reply: HTTPResponse) -> Iterator[bytes]:
    # `readline` would take a chunked body that was cut off for one that has ended.
    rest = b""
    while part := reply.read1(1 << 16):
        *lines, rest = (rest + part).split(b"\n")
        yield from lines


def _events(reply: HTTPResponse) -> Iterator[tuple[str, Json | None]]:
    """Gives each whole event's id and data. One that only keeps the connection alive has neither."""
    fields: dict[bytes, bytes] = {}
    for line in _lines(reply):
        if line.strip():
            name, _, value = line.partition(b":")
            fields[name] = value.strip()
            continue
        if fields.get(b"event") == b"error":
            raise _refusal(reply.status, fields.get(b"data", b""))
        yield fields.get(b"id", b"").decode(), _parse(fields[b"data"]) if b"data" in fields else None
        fields = {}


def _parse(body: bytes) -> Json:
    try:
        answer = json.loads(body)
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        raise _not_an_aggregator()
    return answer


def _not_an_aggregator() -> SidelightError:
    return SidelightError("UNKNOWN", "the answer is not an aggregator's; check the address")


def _refusal(status: int, body: bytes) -> SidelightError:
    if status // 100 == 3:
        return SidelightError("UNKNOWN", "it redirects, which is not followed; give the aggregator's address")
    try:
        error = json.loads(body)["error"]
        return SidelightError(error["code"], error["message"])
    except (ValueError, KeyError, TypeError):
        message = f"HTTP {status} from something that is not an aggregator; check the address and any proxy"
        return SidelightError(PROXY_CODES.get(status, "UNKNOWN"), message)
