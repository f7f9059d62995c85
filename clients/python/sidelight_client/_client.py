"""The calls and their answers."""

import ssl
import time
from base64 import b64decode
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from ._status import task_query
from ._transport import File, Json, SidelightError, Transport, invalid

OnGap = Callable[[Json], object]

# However late a retry comes, it leaves the sidecars this long to report to an aggregator that has restarted.
MIN_RETRY_WAIT_SECONDS = 30


@dataclass(frozen=True)
class Result:
    """How a task ended. `json` is the whole GetResultResponse, with the run's figures."""

    json: Json

    @property
    def cause(self) -> str:
        """A name such as `CAUSE_SUCCEEDED` or `CAUSE_OUT_OF_MEMORY`."""
        return str(self.json["outcome"]["cause"])

    @property
    def failed(self) -> bool:
        """Whether it neither succeeded nor was killed on request."""
        return bool(self.json["outcome"]["failed"])

    @property
    def summary(self) -> str:
        """One sentence with the evidence, for people."""
        return str(self.json["outcome"]["summary"])

    @property
    def stdout(self) -> bytes:
        """Every byte of the file. It raises an error rather than give a part."""
        return self._whole("stdout")

    @property
    def stderr(self) -> bytes:
        """Every byte of the file. It raises an error rather than give a part."""
        return self._whole("stderr")

    def _whole(self, file: str) -> bytes:
        tail = self.json.get(file, {})
        remedy = f'read it with output(), or take the part that is here from json["{file}"]'
        if not tail.get("complete", self.json["complete"]):
            raise SidelightError(
                "DATA_LOSS", f"{file} is not whole; {remedy}. {' '.join(self.json['missing'])}"
            )
        if int(tail.get("offset", 0)):
            raise SidelightError("OUT_OF_RANGE", f"{file} is longer than tail_bytes; {remedy}")
        return b64decode(tail.get("data", ""))


@dataclass(frozen=True)
class Chunk:
    """Some bytes of one file of a subscription, or else that file's `end`."""

    cursor: str
    source: Json
    data: bytes
    end: Json | None


class Client:
    """Calls a Sidelight aggregator, or any of several that share a store. Threads may share one client.

    Each call's keyword arguments are the fields of its request and of its selector, such as
    `framework="batch"` or `group_by=["app", "role"]`. Every failure is a SidelightError.
    """

    def __init__(
        self,
        addresses: str | Sequence[str] = "http://127.0.0.1:7450",
        *,
        token: str | None = None,
        token_file: File | None = None,
        ca_file: File | None = None,
        ssl_context: ssl.SSLContext | None = None,
        retry_seconds: float = 120,
    ) -> None:
        """Checks the settings, and makes no connection yet.

        `addresses` is a list, or a string with commas. `token_file` is read for each connection. `ca_file`
        replaces the system's authorities, and `ssl_context` can also hold a client certificate. A call gives
        up when it has failed for `retry_seconds` with no progress.
        """
        if token is not None and token_file is not None:
            raise invalid("both token and token_file are given; give only one")
        if ca_file is not None:
            if ssl_context is not None:
                raise invalid("both ca_file and ssl_context are given; give only one")
            try:
                ssl_context = ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise invalid(f"{ca_file}: {error}; give a PEM file with BEGIN CERTIFICATE in it") from None
        self._transport = Transport(addresses, token, token_file, ssl_context, retry_seconds)

    def result(self, framework_id: str, task: object, *, wait_seconds: float = 60, **query: object) -> Result:
        """Waits for a task to end. `task` is its id, or a TaskStatus as a dict or a protobuf object."""
        query = task_query(framework_id, task, with_reason=True) | query
        deadline = time.monotonic() + wait_seconds

        def with_time_left() -> Json:
            left = max(deadline - time.monotonic(), min(wait_seconds, MIN_RETRY_WAIT_SECONDS))
            return query | {"wait_seconds": round(left, 1)}

        answer = self._transport.call("/v1/result", with_time_left, max(wait_seconds, 0))
        if "outcome" not in answer:
            message = f"task {query['task']} is not known to have ended; ask again or raise wait_seconds."
            raise SidelightError("DEADLINE_EXCEEDED", " ".join([message, *answer.get("missing", [])]))
        return Result(answer)

    def output(
        self, framework_id: str, task: object, *, on_gap: OnGap | None = None, **query: object
    ) -> Generator[bytes, None, None]:
        """Gives a task's stdout, or its `file`, as it is written and until its last byte is in.

        Missing bytes raise an error, unless there is an `on_gap` to take the response that tells of them.
        """
        query = task_query(framework_id, task, with_reason=False) | {"follow": True} | query
        with closing(self._transport.stream("/v1/output/read", query)) as responses:
            for response in responses:
                if "data" in response:
                    yield b64decode(response["data"]["data"])
                elif "gap" in response:
                    (on_gap or _refuse_gap)(response)
                elif "end" in response:
                    if response["end"]["reason"] == "NEVER_SEEN":
                        raise SidelightError(
                            "NOT_FOUND",
                            f"no run of task {query['task']} was seen; check the ids, and that its agent "
                            "has a sidecar, or raise wait_seconds",
                        )
                    return

    def subscribe(self, *, on_gap: OnGap | None = None, **query: object) -> Generator[Chunk, None, None]:
        """Gives all output that matches, from this call on or from `cursor` or `since`.

        Missing bytes raise an error, unless there is an `on_gap` to take the response that tells of them.
        """
        may_end = query.get("catch_up_only") in (True, "true")
        responses = self._transport.stream("/v1/output/events", query, may_end=may_end)
        # The first response holds only the cursor. Waiting for it fixes the start before the caller goes on.
        next(responses, None)
        return _chunks(responses, on_gap or _refuse_gap)

    def events(self, **query: object) -> Generator[Json, None, None]:
        """Gives starts, ends and crash loops, from this call on or from `cursor` or `since`.

        Each is a WatchRunsResponse, with its `event` and its `cursor`.
        """
        responses = self._transport.stream("/v1/runs/events", query)
        next(responses)
        return (response for response in responses if "event" in response)

    def usage(self, **query: object) -> Json:
        """Gives a GetUsageResponse with the rows of all pages, or of one page if `page_size` is given."""
        answer = self.get("/v1/usage", **query)
        while query.get("page_size") is None and (token := answer.get("next_page_token")):
            page = self.get("/v1/usage", **query | {"page_token": token})
            answer["rows"] += page["rows"]
            answer["next_page_token"] = page["next_page_token"]
        return answer

    def get(self, route: str, /, **query: object) -> Json:
        """Gives the answer of any other JSON route, such as `/v1/runs`."""
        return self._transport.call("/" + route.lstrip("/"), lambda: query)


def _chunks(responses: Generator[Json, None, None], on_gap: OnGap) -> Generator[Chunk, None, None]:
    with closing(responses):
        for response in responses:
            if "gap" in response:
                on_gap(response)
            elif "data" in response or "end" in response:
                data = b64decode(response["data"]["data"]) if "data" in response else b""
                yield Chunk(response["cursor"], response["source"], data, response.get("end"))


def _refuse_gap(response: Json) -> None:
    gap, run = response["gap"], response.get("source", {}).get("container_id")
    where = f"offset {gap['offset']}" + (f" of run {run}" if run else "")
    raise SidelightError(
        "DATA_LOSS", f"output is missing at {where} ({gap['reason']}); give on_gap to go on past gaps"
    )
