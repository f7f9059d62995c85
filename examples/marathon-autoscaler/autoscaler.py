#!/usr/bin/env python3
"""Scales one Marathon app to the number of instances that Sidelight advises."""

import argparse
import json
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from typing import Any

from sidelight_client import Client, SidelightError

TIMEOUT_SECONDS = 60


class RequestError(Exception):
    """Marathon did not answer as it should."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def call(url: str, expected_key: str, body: dict[str, int] | None = None) -> dict[str, Any]:
    """GETs the URL, or PUTs the body to it, and returns a reply that has the expected key."""
    request = urllib.request.Request(
        url,
        method="GET" if body is None else "PUT",
        data=None if body is None else json.dumps(body).encode(),
        headers={"Content-Type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            reply = json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            detail = error.read(500).decode(errors="replace").strip()
        raise RequestError(f"{url} answered {error.code}: {detail}", error.code) from error
    except (OSError, HTTPException, ValueError) as error:
        raise RequestError(f"{url} gave no JSON answer: {error}") from error
    if not isinstance(reply, dict) or expected_key not in reply:
        raise RequestError(f"the answer of {url} has no {expected_key!r}; check the address")
    return reply


def scale_once(settings: argparse.Namespace) -> str:
    """Makes one decision, and returns it in words."""
    answer = Client(settings.sidelight, token_file=settings.token_file, ca_file=settings.ca_file).get(
        "/v1/advice",
        framework=settings.framework,
        app=settings.app,
        target_utilization_percent=settings.target,
    )
    if not answer["instances"]:
        reasons = " ".join(declined["reason"] for declined in answer["declined"])
        return f"no advice. {reasons or f'It is not running under {settings.framework}.'}"
    if len(answer["instances"]) > 1:
        return "no change, as several frameworks run it. Give --framework an id."
    advice = answer["instances"][0]

    url = f"{settings.marathon}/v2/apps{urllib.parse.quote(settings.app)}"
    app = call(url, "app")["app"]
    current = app["instances"]
    if app.get("deployments"):
        return "no change while a deployment is under way."
    if current != advice["current"]:
        return f"no change, as Marathon wants {current} instances and {advice['current']} run."

    # Too few instances do more harm than too many, so it shrinks by a quarter at most.
    wanted = max(advice["recommended"], current - max(1, current // 4))
    wanted = min(max(wanted, settings.minimum), settings.maximum)
    if wanted == current:
        return f"stays at {current}. {advice['reason']}"
    if not settings.apply:
        return f"would go from {current} to {wanted} with --apply. {advice['reason']}"
    try:
        call(url, "deploymentId", {"instances": wanted})
    except RequestError as error:
        if error.status == HTTPStatus.CONFLICT:
            return "no change while a deployment is under way."
        raise
    return f"goes from {current} to {wanted}. {advice['reason']}"


def base_url(text: str) -> str:
    return (text if "://" in text else f"http://{text}").rstrip("/")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("app", type=lambda text: "/" + text.strip("/"), help="the app's id, such as /shop/web")
    add("--sidelight", default="http://127.0.0.1:7450", help="the aggregators' URLs, between commas")
    add("--token-file", help="the file with a token for Sidelight")
    add("--ca-file", help="the authorities to trust for Sidelight")
    add("--marathon", type=base_url, required=True, help="Marathon's URL")
    add("--framework", default="marathon", help="Marathon's name or id in Mesos (marathon)")
    add("--target", type=float, default=70, help="the percent of its CPU to use (70)")
    add("--min", dest="minimum", type=int, default=1, help="the fewest instances (1)")
    add("--max", dest="maximum", type=int, required=True, help="the most instances")
    add("--apply", action="store_true", help="scale the app; without it, only print")
    add("--every", type=float, metavar="SECONDS", help="repeat at this interval")
    settings = parser.parse_args(arguments)
    if not 1 <= settings.minimum <= settings.maximum:
        parser.error("--min must be at least 1 and at most --max")
    if settings.every is not None and not settings.every >= 1:
        parser.error("--every must be at least 1")
    return settings


def main(arguments: Sequence[str]) -> int:
    settings = parse(arguments)
    while True:
        status = 0
        try:
            print(f"{settings.app}: {scale_once(settings)}", flush=True)
        except (RequestError, SidelightError) as error:
            print(f"{settings.app}: {error}", file=sys.stderr)
            status = 1
        if settings.every is None:
            return status
        time.sleep(settings.every)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
