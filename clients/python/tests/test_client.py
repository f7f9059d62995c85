"""The client against scripted servers on loopback."""

import json
import logging
import pickle
import socket
import tempfile
import threading
import time
import unittest
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

from sidelight_client import Client, Result, SidelightError

Json = dict[str, Any]
Reply = Callable[[BaseHTTPRequestHandler], None]

STATUS = {
    "task_id": {"value": "a b&c"},
    "state": "TASK_KILLED",
    "agent_id": {"value": "agent"},
    "container_status": {"container_id": {"value": "run"}},
    "timestamp": 1700000000.25,
    "reason": "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED",
    "message": "é" * 600,
    "healthy": False,
}
STATUS_QUERY = {
    "framework": "f",
    "task": "a b&c",
    "state": "TASK_KILLED",
    "agent": "agent",
    "run": "run",
    "at": "1700000000.25",
    "reason": "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED",
    "message": "é" * 500,
    "healthy": "false",
    "wait_seconds": "5",
}
RESULT = {
    "outcome": {"cause": "CAUSE_EXIT_CODE", "failed": True, "summary": "It exited with 1."},
    "stdout": {"data": "/wA=", "offset": "0", "complete": True},
    "complete": True,
    "missing": [],
}
GAP = {"gap": {"offset": "1", "reason": "ROTATED"}}
END = {"end": {"reason": "RUN_ENDED"}}
STOPPING = 'event: error\ndata: {"error": {"code": "UNAVAILABLE", "message": "stopping"}}\n\n'

logging.getLogger("sidelight_client").addHandler(logging.NullHandler())


def answer(body: object, status: int = 200, **headers: str) -> Reply:
    def reply(handler: BaseHTTPRequestHandler) -> None:
        handler.send_response_only(status)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    return reply


def refusal(status: int, code: str) -> Reply:
    return answer({"error": {"code": code, "message": "the server's words"}}, status)


def stream(*parts: str | float, is_cut: bool = False) -> Reply:
    """Each text is a chunk, and each number a pause."""

    def reply(handler: BaseHTTPRequestHandler) -> None:
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
        handler.wfile.write(b"Transfer-Encoding: chunked\r\n\r\n")
        for part in parts if is_cut else (*parts, ""):
            if isinstance(part, str):
                handler.wfile.write(f"{len(part):x}\r\n{part}\r\n".encode())
            else:
                time.sleep(part)

    return reply


def event(event_id: str, response: Json | None = None) -> str:
    return f"id: {event_id}\ndata: {json.dumps({'cursor': event_id, 'source': {}} | (response or {}))}\n\n"


def data(text: str) -> Json:
    return {"data": {"data": b64encode(text.encode()).decode()}}


@dataclass
class Request:
    path: str
    query: list[tuple[str, str]]
    headers: Message


class Server(ThreadingHTTPServer):
    """Gives its replies in order, and then the last one again."""

    def __init__(self, replies: tuple[Reply, ...]) -> None:
        requests: list[Request] = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                url = urlsplit(self.path)
                requests.append(Request(url.path, parse_qsl(url.query, keep_blank_values=True), self.headers))
                with suppress(ConnectionError):
                    replies[min(len(requests), len(replies)) - 1](self)

        super().__init__(("127.0.0.1", 0), Handler)
        self.requests = requests
        self.url = f"http://127.0.0.1:{self.server_port}"

    def sent(self, header: str) -> list[str | None]:
        return [request.headers[header] for request in self.requests]


class ClientTest(unittest.TestCase):
    def serve(self, *replies: Reply) -> Server:
        server = Server(replies)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return server

    def client(self, *replies: Reply, retry_seconds: float = 5) -> Client:
        self.server = self.serve(*replies)
        return Client(self.server.url, retry_seconds=retry_seconds)

    def fails(self, code: str, words: str, call: Callable[[], object]) -> SidelightError:
        with self.assertRaises(SidelightError) as caught:
            call()
        self.assertEqual(caught.exception.code, code, caught.exception)
        self.assertIn(words, caught.exception.message)
        return caught.exception

    def query_of(self, status: object) -> Json:
        self.client(answer(RESULT)).result("f", status, wait_seconds=5)
        query = dict(self.server.requests[0].query)
        return query | {"wait_seconds": f"{float(query['wait_seconds']):g}"}

    def test_a_status_as_a_dict_picks_its_attempt(self) -> None:
        self.assertEqual(self.query_of(STATUS), STATUS_QUERY)
        self.assertEqual(self.query_of({"task_id": {"value": "t"}, "slave_id": {"value": "s"}})["agent"], "s")
        self.fails("INVALID_ARGUMENT", "give a TaskStatus", lambda: self.query_of({"status": STATUS}))

    def test_a_status_as_a_protobuf_object_picks_its_attempt(self) -> None:
        try:
            mesos, json_format = map(import_module, ["mesos.v1.mesos_pb2", "google.protobuf.json_format"])
        except ImportError:
            self.skipTest("it needs protobuf, and the module that protoc makes of mesos/v1/mesos.proto")
        self.assertEqual(self.query_of(json_format.ParseDict(STATUS, mesos.TaskStatus())), STATUS_QUERY)
        bare = mesos.TaskStatus(task_id={"value": "t"}, state="TASK_STARTING")
        expected = {"framework": "f", "task": "t", "state": "TASK_STARTING", "wait_seconds": "5"}
        self.assertEqual(self.query_of(bare), expected)

    def test_a_result_has_the_outcome_and_the_bytes(self) -> None:
        result = self.client(answer(RESULT)).result("f", "t")
        self.assertEqual(
            (result.cause, result.failed, result.summary, result.stdout, result.stderr),
            ("CAUSE_EXIT_CODE", True, "It exited with 1.", b"\xff\0", b""),
        )

    def test_a_result_never_gives_a_part_of_a_file_for_the_whole(self) -> None:
        tails = {"stdout": {"offset": "9", "complete": True}, "stderr": {"offset": "0", "complete": False}}
        result = Result(tails | {"complete": False, "missing": ["It was rotated."]})
        self.fails("OUT_OF_RANGE", "longer than tail_bytes", lambda: result.stdout)
        self.fails("DATA_LOSS", "It was rotated.", lambda: result.stderr)

    def test_a_task_that_has_not_ended_has_no_result(self) -> None:
        client = self.client(answer({"complete": False, "missing": ["The agent is silent."]}))
        self.fails("DEADLINE_EXCEEDED", "raise wait_seconds", lambda: client.result("f", "t"))
        self.fails("DEADLINE_EXCEEDED", "The agent is silent.", lambda: client.result("f", "t"))

    def test_a_result_may_take_longer_than_the_limit_on_silence(self) -> None:
        def late(handler: BaseHTTPRequestHandler) -> None:
            time.sleep(0.3)
            answer(RESULT)(handler)

        with mock.patch("sidelight_client._transport.SILENCE_SECONDS", 0.1):
            self.assertTrue(self.client(late).result("f", "t", wait_seconds=5).failed)
        self.assertEqual(len(self.server.requests), 1)

    def test_it_moves_to_an_address_that_answers_and_stays_there(self) -> None:
        away, good = self.serve(refusal(503, "UNAVAILABLE")), self.serve(answer({"n": 1}))
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            client = Client(f"127.0.0.1:{closed.getsockname()[1]}, {away.url},{good.url}/a/", retry_seconds=0)
            self.assertEqual([client.get("/v1/runs"), client.get("/v1/runs")], [{"n": 1}] * 2)
        self.assertEqual(len(away.requests), 1)
        self.assertEqual([request.path for request in good.requests], ["/a/v1/runs"] * 2)

    def test_only_passing_failures_are_retried(self) -> None:
        passing = [refusal(429, "RESOURCE_EXHAUSTED"), answer("<html>", 502), lambda _: None]
        client = self.client(*passing, refusal(403, "PERMISSION_DENIED"))
        error = self.fails("PERMISSION_DENIED", "the server's words", client.usage)
        self.assertEqual(len(self.server.requests), 4)
        self.assertEqual(str(pickle.loads(pickle.dumps(error))), str(error))

    def test_retries_end_and_name_the_last_failure(self) -> None:
        client = self.client(refusal(503, "UNAVAILABLE"), retry_seconds=0.3)
        self.fails("UNAVAILABLE", f"{self.server.url}: the server's words", client.usage)
        self.assertIn(len(self.server.requests), range(2, 6))

    def test_another_kind_of_server_is_named_as_such(self) -> None:
        client = self.client(answer("<html>"))
        self.fails("UNKNOWN", "check the address", client.usage)
        self.fails("UNKNOWN", "check the address", client.events)

    def test_a_token_does_not_follow_a_redirect(self) -> None:
        other = self.serve(answer({}))
        server = self.serve(answer("", 307, Location=other.url))
        client = Client(server.url, token="secret")
        self.fails("UNKNOWN", "redirects", client.usage)
        self.fails("UNKNOWN", "redirects", client.events)
        self.assertEqual((server.sent("Authorization"), other.requests), (["Bearer secret"] * 2, []))

    def test_a_token_file_is_read_for_each_call_and_never_quoted(self) -> None:
        server = self.serve(answer({}))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "token")
            path.write_text("# ours\r\none \r\n", "utf-8-sig")
            client = Client(server.url, token_file=path)
            client.usage()
            path.write_text("two\n", "utf-16")
            client.usage()
            path.write_text("secret\nsecret\n")
            self.assertNotIn("secret", str(self.fails("INVALID_ARGUMENT", str(path), client.usage)))
        self.assertEqual(server.sent("Authorization"), ["Bearer one", "Bearer two"])

    def test_bad_settings_are_refused_at_once(self) -> None:
        def refused(words: str, addresses: str | list[str], **settings: Any) -> None:
            self.fails("INVALID_ARGUMENT", words, lambda: Client(addresses, **settings))

        for address in ["", "ftp://localhost", "localhost:port", "http://u:p@localhost", "local host"]:
            refused("write it like", address)
        refused("write it like", [])
        refused("check the path", "localhost", token_file=Path(__file__, "none"))
        refused("give a PEM file", "https://localhost", ca_file=__file__)
        refused("write it with https://", "localhost", ssl_context=mock.Mock())

    def test_usage_joins_its_pages_unless_a_size_is_given(self) -> None:
        first = answer({"rows": [1], "next_page_token": "p"})
        client = self.client(first, answer({"rows": [2], "next_page_token": ""}), first)
        since = datetime.fromtimestamp(1700000000, timezone.utc)
        self.assertEqual(client.usage(app=["a", "b"], since=since, role=None)["rows"], [1, 2])
        expected = [("app", "a"), ("app", "b"), ("since", "1700000000.0"), ("page_token", "p")]
        self.assertEqual(self.server.requests[1].query, expected)
        self.assertEqual(client.usage(page_size=1)["rows"], [1])

    def test_output_resumes_after_the_last_whole_event_however_it_broke(self) -> None:
        client = self.client(
            stream(event("1", data("a")), event("2", data("b"))[:-1], is_cut=True),
            stream(event("2", data("b"))[:9], event("2", data("b"))[9:], ":\n\n", STOPPING),
            stream(event("3", data("c"))),
            stream(event("4", data("d")), 1.0, is_cut=True),
            stream(event("4", END)),
        )
        with mock.patch("sidelight_client._transport.SILENCE_SECONDS", 0.5):
            self.assertEqual(b"".join(client.output("f", STATUS)), b"abcd")
        self.assertEqual(self.server.sent("Last-Event-ID"), [None, "1", "2", "3", "4"])
        self.assertNotIn("reason", dict(self.server.requests[0].query))

    def test_a_stream_that_makes_no_progress_is_given_up(self) -> None:
        client = self.client(stream(event("1", {"start": {}}), STOPPING), retry_seconds=0.5)
        self.fails("UNAVAILABLE", "gave up", lambda: list(client.output("f", "t")))

    def test_progress_or_a_steady_connection_renews_the_time_for_retries(self) -> None:
        moving = [stream(event(str(number), data("a")), STOPPING) for number in range(6)]
        quiet = [stream(0.15, ":\n\n", STOPPING)] + [stream(0.15, ":\n\n")] * 2
        client = self.client(*moving, *quiet, stream(event("5", END)), retry_seconds=0.1)
        self.assertEqual(b"".join(client.output("f", "t")), b"aaaaaa")

    def test_a_stream_that_is_kept_alive_and_always_refused_is_given_up(self) -> None:
        client = self.client(
            *[stream(0.15, ":\n\n", STOPPING)] * 5, stream(event("", END)), retry_seconds=0.1
        )
        self.fails("UNAVAILABLE", "gave up", lambda: list(client.output("f", "t")))

    def test_a_quiet_stream_outlives_a_proxy_that_limits_connections(self) -> None:
        client = self.client(*[stream(0.25, ":\n\n")] * 6, stream(event("", END)), retry_seconds=1)
        with mock.patch("sidelight_client._transport.SILENCE_SECONDS", 1):
            self.assertEqual(list(client.output("f", "t")), [])

    def test_a_gap_is_an_error_unless_it_is_taken(self) -> None:
        client = self.client(
            stream(event("0"), event("1", data("a")), event("2", GAP), event("3", data("b")), event("4", END))
        )
        self.fails("DATA_LOSS", "offset 1 (ROTATED)", lambda: list(client.output("f", "t")))
        self.fails("DATA_LOSS", "offset 1 (ROTATED)", lambda: list(client.subscribe()))
        gaps: list[Json] = []
        self.assertEqual(list(client.output("f", "t", on_gap=gaps.append)), [b"a", b"b"])
        chunks = client.subscribe(on_gap=gaps.append, catch_up_only=True)
        self.assertEqual(
            [(chunk.cursor, chunk.data, chunk.end) for chunk in chunks],
            [("1", b"a", None), ("3", b"b", None), ("4", b"", END["end"])],
        )
        self.assertEqual([gap["gap"] for gap in gaps], [GAP["gap"]] * 2)

    def test_a_task_that_was_never_seen_is_not_one_that_printed_nothing(self) -> None:
        ends = [stream(event("", {"end": {"reason": reason}})) for reason in ["NEVER_LAUNCHED", "NEVER_SEEN"]]
        client = self.client(*ends)
        self.assertEqual(list(client.output("f", "t")), [])
        self.fails("NOT_FOUND", "check the ids", lambda: list(client.output("f", "t")))

    def test_a_search_that_is_cut_between_events_goes_on(self) -> None:
        client = self.client(
            stream(event("0"), event("1", data("a")), is_cut=True), stream(event("1"), event("2", data("b")))
        )
        self.assertEqual([chunk.data for chunk in client.subscribe(catch_up_only=True)], [b"a", b"b"])

    def test_events_start_with_the_call_and_resume_at_a_bare_cursor(self) -> None:
        client = self.client(
            stream(event("0"), event("7"), is_cut=True),
            stream(event("7"), event("8", {"event": {"id": "e"}})),
        )
        events = client.events(type="run_ended")
        self.assertEqual(len(self.server.requests), 1)
        self.assertEqual(next(events), {"cursor": "8", "source": {}, "event": {"id": "e"}})
        events.close()
        self.assertEqual(self.server.sent("Last-Event-ID"), [None, "7"])
