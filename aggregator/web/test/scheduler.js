// Launches tasks through the stand-in master's scheduler API.

import { setTimeout as sleep } from "node:timers/promises";

/** The tasks run until the signal is aborted. Gives a function that launches one, and gives the framework's id. */
export async function register(master, framework, signal) {
  const post = (call, headers) =>
    fetch(`${master}/api/v1/scheduler`, {
      method: "POST", body: JSON.stringify(call), signal,
      headers: { "content-type": "application/json", accept: "application/json", ...headers },
    });
  const stream = await post({ type: "SUBSCRIBE", subscribe: { framework_info: { user: "", name: framework } } });
  // A response that is collected hangs up, and the master then removes the framework.
  signal.addEventListener("abort", () => stream);
  const events = records(stream.body.getReader());
  const send = async (call) => {
    const reply = await post(call, { "mesos-stream-id": stream.headers.get("mesos-stream-id") });
    if (!reply.ok) throw new Error(await reply.text());
  };
  const offers = [];
  const { framework_id } = (await events.next()).value.subscribed;
  const listen = async () => {
    for await (const { offers: offered, update } of events) {
      offers.push(...(offered?.offers ?? []));
      const { agent_id, task_id, uuid } = update?.status ?? {};
      if (uuid) await send({ type: "ACKNOWLEDGE", framework_id, acknowledge: { agent_id, task_id, uuid } });
    }
  };
  listen().catch((error) => signal.aborted || Promise.reject(error));

  return async ({ id, name = id, labels = [], command }) => {
    while (!offers.length) await sleep(50, undefined, { signal });
    const [offer, scalar] = [offers.shift(), (name, value) => ({ name, type: "SCALAR", scalar: { value } })];
    const task = {
      name, task_id: { value: id }, agent_id: offer.agent_id, command: { value: command },
      resources: [scalar("cpus", 0.1), scalar("mem", 32)], labels: { labels },
    };
    await send({ type: "ACCEPT", framework_id, accept: { offer_ids: [offer.id], operations: [{ type: "LAUNCH", launch: { task_infos: [task] } }] } });
    return framework_id.value;
  };
}

/** RecordIO: a length, a newline, and that many bytes of JSON. */
async function* records(reader) {
  for (let held = Buffer.alloc(0); ; ) {
    const start = held.indexOf("\n") + 1;
    const end = start + Number(held.subarray(0, start).toString());
    if (start > 0 && held.length >= end) {
      yield JSON.parse(held.subarray(start, end).toString());
      held = held.subarray(end);
    } else {
      held = Buffer.concat([held, (await reader.read()).value]);
    }
  }
}
