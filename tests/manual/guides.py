"""Runs the commands of the guides, each guide in a folder and a shell of its own."""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

GUIDES = ["try", "rollout", "on-call", "scheduler", "sizing", "chargeback", "migrating"]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A command with its continuation lines, and then what it prints.
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.MULTILINE)
SAVED_AS = re.compile(r"# (\S+\.\w+)\n")
TIMEOUT_SECONDS = 300
# The daemons stop with the guide's shell. A unit has started once its daemon has had time to report.
PRELUDE = """
trap 'jobs -p | xargs -r kill; wait' EXIT
systemctl() {
  local daemon=${3#sidelight-}
  sidelight "$daemon" --config "/etc/sidelight/$daemon.toml" >"$daemon.log" 2>&1 &
  sleep 5
  kill -0 $! || { cat "$daemon.log"; return 1; }
}
"""


class Host:
    """What stands in for the hosts, paths and accounts that a guide names."""

    def __init__(self, guide: str, folder: Path, server: str, master: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with urllib.request.urlopen(f"{master}/master/state-summary") as reply:
            agent = min(json.load(reply)["slaves"], key=lambda agent: str(agent["hostname"]))
        self.folder = folder
        self.variables = {} if guide == "rollout" else {"SIDELIGHT_SERVER": server}
        self.names = {
            "http://127.0.0.1:7450": server,
            "zk://zk1:2181,zk2:2181/mesos": master,
            "127.0.0.1:5051": agent["pid"].partition("@")[2],
            "0.0.0.0:7450": f"127.0.0.1:{port}",
            "monitor:7450": f"localhost:{port}",
            "DNS:monitor": "DNS:localhost",
            "/etc/sidelight": str(folder),
            "/var/lib/sidelight": f"{folder}/data",
            "chgrp sidelight": f"chgrp {os.getgid()}",
        }

    def translate(self, text: str) -> str:
        return re.sub("|".join(map(re.escape, self.names)), lambda name: self.names[name[0]], text)


def run(text: str, host: Host) -> list[str]:
    """Gives what each of a guide's commands printed."""
    script, count = PRELUDE, 0
    for language, block in BLOCK.findall(text):
        if name := SAVED_AS.match(block):
            (host.folder / host.translate(name[1])).write_text(host.translate(block))
        for command, _ in COMMAND.findall(block) if language == "console" else []:
            script += f"{{\n{command}}} >{host.folder}/{count}.out 2>&1\n"
            count += 1
    shell = subprocess.run(
        ["bash", "-e", "-c", host.translate(script)],
        cwd=host.folder,
        env=os.environ | host.variables,
        timeout=TIMEOUT_SECONDS,
        check=False,
    )
    files = [host.folder / f"{number}.out" for number in range(count)]
    printed = [file.read_text() for file in files if file.exists()]
    if shell.returncode != 0:
        sys.exit(f"command {len(printed)} exited with {shell.returncode}:\n{printed[-1]}")
    return printed


def differences(text: str, printed: list[str]) -> list[str]:
    """Figures and ids differ from run to run, but words do not."""
    commands = [
        found
        for language, block in BLOCK.findall(text)
        if language == "console"
        for found in COMMAND.findall(block)
    ]
    return [
        f"$ {command}printed:\n{real}but the guide has:\n{shown}"
        for (command, shown), real in zip(commands, printed, strict=True)
        if bool(shown) != bool(real)
        or any(word not in real for word in re.findall(r"\b[A-Za-z_]{4,}\b", shown.partition("\n")[0]))
    ]


def with_output(text: str, printed: list[str]) -> str:
    outputs = iter(printed)

    def fill(block: re.Match[str]) -> str:
        if block[1] != "console":
            return block[0]
        return "```console\n" + COMMAND.sub(lambda found: f"$ {found[1]}{next(outputs)}", block[2]) + "```"

    return BLOCK.sub(fill, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True, help="the demo's aggregator")
    parser.add_argument("--master", required=True, help="the demo's master")
    parser.add_argument("--write", action="store_true", help="put the real output into the guides")
    args = parser.parse_args()
    for guide in GUIDES:
        page = Path(f"docs/{guide}.md")
        print(page, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            printed = run(page.read_text(), Host(guide, Path(folder), args.server, args.master))
        if args.write:
            page.write_text(with_output(page.read_text(), printed))
        elif found := differences(page.read_text(), printed):
            sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
