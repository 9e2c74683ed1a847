// Polls the server, and passes its answers to the parts of the page.

import { ActorTable } from "./actors.js";
import { Chart, LATENCY, RATE, SHARE } from "./chart.js";
import { Chat } from "./chat.js";
import { setText } from "./dom.js";
import { EventList } from "./events.js";
import { formatInteger, formatTime } from "./format.js";
import { History } from "./history.js";
import { getJson, getText, ServerError } from "./server.js";

const POLL_MS = 1000;
const METRICS = "metrics?experts=false"; // theirs can take a megabyte
const CLOSED_STATES = {
  falling_asleep: ["Falling asleep", "Running requests are finishing, and new ones get 503."],
  asleep: ["Asleep", "Weights and KV are freed. Requests get 503 until /wake_up."],
  waking_up: ["Waking up", "Requests get 503 until the weights have loaded."],
  pausing: ["Updating weights", "Running requests are finishing, and new ones wait."],
  updating_weights: ["Updating weights", "New requests wait until the weights have loaded."],
  shutting_down: ["Shutting down", "Running requests are finishing, and new ones are refused."],
};

const byId = (id) => document.getElementById(id);
const now = () => Date.now() / 1000; // performance.now() may stand still while a laptop sleeps

class Monitor {
  #history = new History(document.querySelector("meta[name=metrics-prefix]").content);
  #actors = new ActorTable(byId("actors"));
  #events = new EventList(byId("events"));
  #charts = [
    new Chart(byId("output"), RATE, { output: "tokens/s" }),
    new Chart(byId("prompt"), RATE, { prompt: "tokens/s" }),
    new Chart(byId("first-token"), LATENCY, { firstToken50: "p50", firstToken95: "p95" }),
    new Chart(byId("inter-token"), LATENCY, { interToken50: "p50", interToken95: "p95" }),
    new Chart(byId("limits"), SHARE, { within: "of requests" }),
    new Chart(byId("placement"), SHARE, { prefill: "prefill", decode: "decode" }),
  ];
  #modelSince = null; // the time of the latest rolling update when the model was read, or 0
  #lastUpdate = null;

  async run() {
    for (;;) {
      await this.#poll().catch((error) => this.#showFailure(error));
      for (const chart of this.#charts) chart.show(this.#history.points);
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  async #poll() {
    const [cluster, metrics] = await Promise.all([getJson("cluster"), getText(METRICS)]);
    this.#history.add(now(), metrics);
    this.#actors.show(cluster);
    this.#events.show(cluster);
    this.#lastUpdate = new Date();
    if (Object.hasOwn(CLOSED_STATES, cluster.state)) {
      showStatus("waiting", ...CLOSED_STATES[cluster.state]);
    } else if (cluster.actors.some(({ role, state }) => role === "decode" && state === "serving")) {
      showStatus("live", "Live", "");
      const since = cluster.events?.findLast(({ kind }) => kind === "update")?.time ?? 0;
      if (since !== this.#modelSince) await this.#showModel();
      this.#modelSince = since;
    } else {
      showStatus("waiting", "Not serving", "No decode actor is serving at the moment.");
    }
  }

  async #showModel() {
    const [model] = (await getJson("v1/models")).data;
    setText(byId("model"), `${model.id} · ${formatInteger(model.max_model_len)}-token context`);
    document.title = `Tandem · ${model.id}`;
  }

  #showFailure(error) {
    this.#history.addGap(now());
    this.#modelSince = null; // the server may come back with another
    const age = this.#lastUpdate ? ` What you see is from ${formatTime(this.#lastUpdate)}.` : "";
    if (error.status === 401) {
      showStatus("down", "Key refused", `Reload, and give the API key as the password.${age}`);
    } else {
      const what = error instanceof ServerError ? `answers: ${error.message}` : "does not answer";
      showStatus("down", "Unreachable", `The server ${what}.${age} Trying again…`);
    }
  }
}

function showStatus(status, word, problem) {
  document.body.dataset.status = status;
  setText(byId("status"), word);
  setText(byId("problem"), problem);
  byId("problem").hidden = !problem;
}

new Chat(byId("chat"));
new Monitor().run();
