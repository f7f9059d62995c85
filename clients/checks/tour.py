"""Opens each kind of call on the running task `gated`, and prints what they give. Tour.java does the same."""

import sys
from concurrent.futures import ThreadPoolExecutor

from sidelight_client import Client, SidelightError

addresses, framework = sys.argv[1:]
for stranger in Client(addresses, token_file="scheduler.token"), Client(addresses, ca_file="ca.pem"):
    try:
        stranger.usage()
    except SidelightError as error:
        print("refused:", error.code, "certificate" if "certificate" in error.message else "token")

sidelight = Client(addresses, token_file="scheduler.token", ca_file="ca.pem")
result = ThreadPoolExecutor().submit(sidelight.result, framework, "gated")
events = sidelight.events(framework=framework, type="run_ended")
lines = sidelight.subscribe(framework=framework, file="stdout", lines=True, since="1h")
output = sidelight.output(framework, "gated")
print("subscribe:", next(lines).data.decode(), end="")
first = next(output)
rows = sidelight.usage(framework=framework, group_by="task")["rows"]
print("usage:", *(row["key"]["task_id"] for row in rows), flush=True)

# The aggregator is now killed, the task ends, and the aggregator comes back.
print("output:", (first + b"".join(output)).decode(), end="")
for chunk in lines:
    if chunk.end:
        break
    print("subscribe:", chunk.data.decode(), end="")
event = next(events)["event"]
print("events:", event["type"], event["outcome"]["cause"])
print("result:", result.result().stdout.decode(), end="")
