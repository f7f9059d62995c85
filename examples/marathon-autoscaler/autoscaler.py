#!/usr/bin/env python3
"""Scales one Marathon app to the number of instances, or the size, that Sidelight advises."""

import argparse
import base64
import json
import math
import ssl
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from datetime import datetime
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any

from sidelight_client import Client, SidelightError

TIMEOUT_SECONDS = 60
MEGABYTE = 1 << 20

Json = dict[str, Any]
# The fields to change in Marathon's app, the change in words, and its reason.
Decision = tuple[Json, str, str]


class RequestError(Exception):
    """Marathon did not answer as it should."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def authorization(settings: argparse.Namespace) -> str | None:
    """The files are read for each request, so that they can be replaced."""
    if settings.marathon_token_file:
        token = settings.marathon_token_file.read_text("utf-8-sig").strip()
        return f"token={token}"
    if settings.marathon_credentials_file:
        pair = settings.marathon_credentials_file.read_text("utf-8-sig").strip()
        return "Basic " + base64.b64encode(pair.encode()).decode()
    return None


def call(settings: argparse.Namespace, expected_key: str, body: Json | None = None) -> Json:
    """GETs the app from Marathon, or PUTs the body to it, and returns a reply that has the expected key."""
    url = f"{settings.marathon}/v2/apps{urllib.parse.quote(settings.app)}"
    request = urllib.request.Request(
        url,
        method="GET" if body is None else "PUT",
        data=None if body is None else json.dumps(body).encode(),
        headers={"Content-Type": "application/json"},
    )
    try:
        if credentials := authorization(settings):
            if not credentials.isprintable():
                raise RequestError("Marathon's token file must hold one line")
            request.add_unredirected_header("Authorization", credentials)
        context = ssl.create_default_context(cafile=settings.marathon_ca_file)
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS, context=context) as response:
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


def count_change(advice: Json, current: int, settings: argparse.Namespace) -> Decision:
    # Too few instances do more harm than too many, so it shrinks by a quarter at most.
    wanted = max(advice["recommended"], current - max(1, current // 4))
    wanted = min(max(wanted, settings.minimum), settings.maximum)
    if wanted == current:
        return {}, f"stays at {current}", advice["reason"]
    return {"instances": wanted}, f"from {current} to {wanted}", advice["reason"]


def size_change(advice: Json, app: Json, settings: argparse.Namespace) -> Decision:
    changes, words, reasons = {}, [], []
    for resource, field, unit in [("cpu", "cpus", 1), ("memory", "mem", MEGABYTE)]:
        resize = advice.get(resource)
        # Advice for another size than Marathon's is from before a change.
        if resize and math.isclose(resize["current"] / unit, app[field], rel_tol=0.01):
            reasons.append(resize["reason"])
            wanted = min(resize["recommended"] / unit, max(getattr(settings, f"max_{field}"), app[field]))
            if resize["recommended"] != resize["current"] and wanted != app[field]:
                changes[field] = wanted
                words.append(f"from {field} {app[field]:g} to {changes[field]:g}")
    return changes, " and ".join(words) or "keeps its size", " ".join(reasons)


def cooling_seconds(app: Json, cooldown: float) -> float:
    """Marathon's version is the time of the app's last change, so this holds across runs of the script."""
    changed = datetime.fromisoformat(app["version"].replace("Z", "+00:00"))
    return changed.timestamp() + cooldown - time.time()


def scale_once(settings: argparse.Namespace) -> str:
    """Makes one decision, and returns it in words."""
    answer = Client(settings.sidelight, token_file=settings.token_file, ca_file=settings.ca_file).get(
        "/v1/advice",
        framework=settings.framework,
        app=settings.app,
        target_utilization_percent=settings.target,
    )
    found = answer["sizes" if settings.sizes else "instances"]
    if not found:
        reasons = " ".join(declined["reason"] for declined in answer["declined"])
        return f"no advice. {reasons or f'It is not running steadily under {settings.framework}.'}"
    if len(found) > 1:
        return "no change, as several frameworks run it. Give --framework an id."

    advice, app = found[0], call(settings, "app")["app"]
    if app.get("deployments"):
        return "no change while a deployment is under way."
    if (seconds := cooling_seconds(app, settings.cooldown)) > 0:
        return f"no change for another {seconds:.0f} s, as it was changed lately."
    if settings.sizes:
        changes, words, reason = size_change(advice, app, settings)
    elif app["instances"] != advice["current"]:
        return f"no change, as Marathon wants {app['instances']} instances and {advice['current']} run."
    else:
        changes, words, reason = count_change(advice, app["instances"], settings)

    if not changes:
        return f"{words}. {reason}"
    if not settings.apply:
        return f"would go {words} with --apply. {reason}"
    try:
        call(settings, "deploymentId", changes)
    except RequestError as error:
        if error.status == HTTPStatus.CONFLICT:
            return "no change while a deployment is under way."
        raise
    return f"goes {words}. {reason}"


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
    add("--marathon-credentials-file", type=Path, help="the file with USER:PASSWORD for Marathon")
    add("--marathon-token-file", type=Path, help="the file with a DC/OS token for Marathon")
    add("--marathon-ca-file", help="the authorities to trust for Marathon")
    add("--framework", default="marathon", help="Marathon's name or id in Mesos (marathon)")
    add("--target", type=float, default=70, help="the percent of its CPU to use (70)")
    add("--min", dest="minimum", type=int, default=1, help="the fewest instances (1)")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--max", dest="maximum", type=int, help="scale the count, to at most so many")
    mode.add_argument("--sizes", action="store_true", help="change cpus and mem, which restarts the app")
    add("--max-cpus", type=float, default=8, help="raise cpus no further than this (8)")
    add("--max-mem", type=float, default=16384, metavar="MB", help="raise mem no further than this (16384)")
    add("--cooldown", type=float, default=600, metavar="SECONDS", help="wait after any change (600)")
    add("--apply", action="store_true", help="scale the app; without it, only print")
    add("--every", type=float, metavar="SECONDS", help="repeat at this interval")
    settings = parser.parse_args(arguments)
    if not settings.sizes and not 1 <= settings.minimum <= settings.maximum:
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
