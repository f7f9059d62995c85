"""The autoscaler against one mock on loopback that plays both Sidelight and Marathon."""

import contextlib
import io
import json
import os
import tempfile
import threading
import time
import unittest
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import autoscaler

ADVICE = "/v1/advice?framework=marathon&app=%2Fshop%2Fweb&target_utilization_percent=70"
APP = "/v2/apps/shop/web"


@dataclass
class Scene:
    running: int = 8
    configured: int = 8
    recommended: int | None = 10
    deployments: list[dict[str, str]] = field(default_factory=list)
    changed_seconds_ago: int = 3600
    put_status: int = 200
    credentials: list[str | None] = field(default_factory=list)
    puts: list[object] = field(default_factory=list)

    def replies(self) -> dict[str, object]:
        advice = {"current": self.running, "recommended": self.recommended, "reason": "Busy."}
        size = {
            "cpu": {"current": 1, "recommended": 1, "reason": "Right."},
            "memory": {"current": 128 << 20, "recommended": 228 << 20, "reason": "Killed."},
        }
        version = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(time.time() - self.changed_seconds_ago))
        app = {"instances": self.configured, "cpus": 1, "mem": 128, "version": version}
        return {
            ADVICE: {"instances": [advice], "sizes": [size], "declined": []}
            if self.recommended
            else {"instances": [], "declined": [{"reason": "Coverage is too poor."}]},
            APP: {"app": {**app, "deployments": self.deployments}},
        }

    def run(self, *flags: str) -> tuple[int, str]:
        """The autoscaler's exit status and all that it printed."""
        scene = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                reply = scene.replies().get(self.path)
                self.answer(200 if reply else 404, reply)

            def do_PUT(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                scene.credentials.append(self.headers["Authorization"])
                scene.puts.append((self.path, json.loads(body)))
                self.answer(scene.put_status, {"deploymentId": "1"})

            def answer(self, status: int, reply: object) -> None:
                self.send_response_only(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        output = io.StringIO()
        with (
            HTTPServer(("127.0.0.1", 0), Handler) as server,
            mock.patch.dict(os.environ, no_proxy="*"),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            address = f"127.0.0.1:{server.server_port}"
            common = ["shop/web", "--sidelight", address, "--marathon", address]
            common += [] if "--sizes" in flags else ["--max", "20"]
            try:
                return autoscaler.main([*common, *flags]), output.getvalue()
            finally:
                server.shutdown()


class AutoscalerTest(unittest.TestCase):
    def test_it_only_prints_by_default(self) -> None:
        scene = Scene()
        self.assertEqual(scene.run(), (0, "/shop/web: would go from 8 to 10 with --apply. Busy.\n"))
        self.assertEqual(scene.puts, [])

    def test_it_grows_at_once_shrinks_slowly_and_keeps_to_its_bounds(self) -> None:
        for recommended, minimum, expected in [(16, 1, 16), (99, 1, 20), (1, 1, 6), (1, 7, 7)]:
            scene = Scene(recommended=recommended)
            self.assertEqual(scene.run("--apply", "--min", str(minimum))[0], 0)
            self.assertEqual(scene.puts, [(APP, {"instances": expected})])

    def test_it_holds_still_when_in_doubt_and_says_why(self) -> None:
        for scene, words in [
            (Scene(recommended=8), "stays at 8"),
            (Scene(recommended=None), "Coverage is too poor"),
            (Scene(deployments=[{"id": "1"}]), "deployment"),
            (Scene(changed_seconds_ago=60), "changed lately"),
            (Scene(configured=0), "Marathon wants 0 instances and 8 run"),
        ]:
            self.assertIn(words, scene.run("--apply")[1])
            self.assertEqual(scene.puts, [])

    def test_it_applies_the_sizes_that_differ_with_its_credentials(self) -> None:
        scene = Scene()
        with tempfile.NamedTemporaryFile("w", buffering=1) as file:
            file.write("ops:secret\n")
            _, output = scene.run("--sizes", "--apply", "--marathon-credentials-file", file.name)
        self.assertEqual(output, "/shop/web: goes from mem 128 to 228. Right. Killed.\n")
        self.assertEqual((scene.puts, scene.credentials), ([(APP, {"mem": 228})], ["Basic b3BzOnNlY3JldA=="]))

    def test_a_size_is_not_raised_past_its_ceiling(self) -> None:
        for ceiling, puts in [("200", [(APP, {"mem": 200})]), ("100", [])]:
            scene = Scene()
            scene.run("--sizes", "--apply", "--max-mem", ceiling)
            self.assertEqual(scene.puts, puts)

    def test_a_locked_app_is_not_forced(self) -> None:
        scene = Scene(put_status=409)
        status, output = scene.run("--apply")
        self.assertEqual((status, len(scene.puts)), (0, 1))
        self.assertIn("deployment", output)

    def test_a_refusal_is_a_failure_that_names_the_url(self) -> None:
        status, output = Scene(put_status=401).run("--apply")
        self.assertEqual(status, 1)
        self.assertIn(f"{APP} answered 401", output)
