#!/usr/bin/env python3
"""A Mesos scheduler whose next launch depends on what its last task printed.

Each task works out one step of the Collatz sequence. The scheduler reads the result from Sidelight,
prints it, and launches the next task on it, until the sequence reaches 1.
"""

import argparse
import getpass
import json
import sys
from collections.abc import Iterator
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urljoin
from urllib.request import Request, urlopen

from sidelight_client import Client, SidelightError

Json = dict[str, Any]

RESOURCES = {"cpus": 0.1, "mem": 32}
LIVE_STATES = {"TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING"}
# Longer than the master's heartbeat interval.
TIMEOUT_SECONDS = 90
MAX_REDIRECTS = 3


class SchedulerError(Exception):
    """Something that ends the run, in words for the user."""


class Mesos:
    """A framework's subscription to the leading master, over the v1 scheduler API."""

    def __init__(self, master: str, name: str) -> None:
        self._url = urljoin(master, "/api/v1/scheduler")
        self._headers = {"Content-Type": "application/json", "Accept": "application/json"}
        info = {"user": getpass.getuser(), "name": name}
        self._stream = self._post({"type": "SUBSCRIBE", "subscribe": {"framework_info": info}})
        self._headers["Mesos-Stream-Id"] = self._stream.headers["Mesos-Stream-Id"]
        self.framework_id: str = next(self.events())["subscribed"]["framework_id"]["value"]

    def events(self) -> Iterator[Json]:
        while length := self._stream.readline():
            event = json.loads(self._stream.read(int(length)))
            if event["type"] == "ERROR":
                raise SchedulerError(f"the master says: {event['error']['message']}")
            yield event
        raise SchedulerError("the master closed the subscription")

    def call(self, kind: str, **body: Any) -> None:
        message = {"type": kind, "framework_id": {"value": self.framework_id}}
        self._post(message | {kind.lower(): body} if body else message).close()

    def _post(self, message: Json) -> HTTPResponse:
        for _ in range(MAX_REDIRECTS + 1):
            request = Request(self._url, json.dumps(message).encode(), self._headers)
            try:
                reply: HTTPResponse = urlopen(request, timeout=TIMEOUT_SECONDS)
            except HTTPError as error:
                if error.code != HTTPStatus.TEMPORARY_REDIRECT:
                    raise
                self._url = urljoin(self._url, error.headers["Location"])
            else:
                return reply
        raise SchedulerError("the masters do not agree on a leader")


def fits(offer: Json) -> bool:
    offered = {item["name"]: item.get("scalar", {}).get("value", 0) for item in offer.get("resources", [])}
    return all(offered.get(name, 0) >= amount for name, amount in RESOURCES.items())


def launch(task_id: str, command: str, offer: Json) -> Json:
    task = {
        "name": "collatz",
        "task_id": {"value": task_id},
        "agent_id": offer["agent_id"],
        "command": {"value": command},
        "resources": [
            {"name": name, "type": "SCALAR", "scalar": {"value": amount}}
            for name, amount in RESOURCES.items()
        ],
    }
    return {"type": "LAUNCH", "launch": {"task_infos": [task]}}


def run_task(mesos: Mesos, task_id: str, command: str) -> Json:
    """Launch a command on the first offer that fits, and return its terminal TaskStatus."""
    mesos.call("REVIVE")
    launched = False
    events = mesos.events()
    while True:
        event = next(events)
        for offer in event.get("offers", {}).get("offers", []):
            if not launched and fits(offer):
                mesos.call("ACCEPT", offer_ids=[offer["id"]], operations=[launch(task_id, command, offer)])
                launched = True
            else:
                mesos.call("DECLINE", offer_ids=[offer["id"]])
        if event["type"] != "UPDATE":
            continue
        status: Json = event["update"]["status"]
        if "uuid" in status:
            mesos.call("ACKNOWLEDGE", **{field: status[field] for field in ("agent_id", "task_id", "uuid")})
        if status["task_id"]["value"] == task_id and status["state"] not in LIVE_STATES:
            return status


def collatz(mesos: Mesos, sidelight: Client, number: int) -> Iterator[int]:
    yield number
    while number > 1:
        status = run_task(mesos, f"after-{number}", f"n={number}; echo $((n % 2 ? 3 * n + 1 : n / 2))")
        result = sidelight.result(mesos.framework_id, status)
        if result.cause != "CAUSE_SUCCEEDED":
            raise SchedulerError(result.summary)
        number = int(result.stdout)
        yield number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--master", required=True, metavar="URL", help="a Mesos master")
    parser.add_argument("--sidelight", default="http://127.0.0.1:7450", metavar="URL", help="the aggregator")
    parser.add_argument("--start", type=int, default=6, metavar="N", help="the first number (default 6)")
    arguments = parser.parse_args()
    try:
        mesos = Mesos(arguments.master, "collatz")
        for number in collatz(mesos, Client(arguments.sidelight), arguments.start):
            print(number, flush=True)
        mesos.call("TEARDOWN")
    except HTTPError as error:
        sys.exit(f"{error.url}: {error}: {error.read().decode(errors='replace').strip()}")
    except (SchedulerError, SidelightError, HTTPException, OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
