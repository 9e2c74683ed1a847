// The cluster's latest events and the controller's decisions, in one list.

import { html, setChildren } from "./dom.js";
import { formatTime } from "./format.js";

const ALSO_EVENTS = ["start", "stop", "drain"]; // these decisions would show twice
const ROUTINE = ["move", "watermark"]; // they come in bursts, which would bury the rest

/** Newest first. */
function merge({ events = [], decisions }) {
  const others = decisions
    .filter(({ kind }) => !(events.length && ALSO_EVENTS.includes(kind)))
    .map(({ reason, ...decision }) => ({ ...decision, message: reason }));
  return [...events, ...others].sort((a, b) => a.time - b.time).reverse();
}

/** Keeps the newest of each routine kind, with a count of the others. */
function foldRoutine(entries) {
  return entries.flatMap((entry) => {
    if (!ROUTINE.includes(entry.kind)) return [entry];
    const [newest, ...earlier] = entries.filter(({ kind }) => kind === entry.kind);
    const count = earlier.length ? ` (and ${earlier.length} earlier)` : "";
    return entry === newest ? [{ ...entry, message: entry.message + count }] : [];
  });
}

function item({ time, kind, actor, message }) {
  const date = new Date(time * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} `;
  const element = html(
    "li",
    "",
    html("time", "", day + formatTime(date)),
    html("span", "kind", kind.replaceAll("_", " ")),
    html("span", "id", actor),
    html("span", "message", message),
  );
  element.dataset.kind = kind;
  return element;
}

export class EventList {
  #card;
  #showsAll;
  #entries = [];
  #items = new Map();

  constructor(card) {
    this.#card = card;
    this.#showsAll = card.querySelector("input");
    this.#showsAll.addEventListener("change", () => this.#draw());
  }

  show(cluster) {
    this.#entries = merge(cluster);
    this.#draw();
  }

  #draw() {
    const today = new Date().toDateString(); // in the key, so that items gain their day at midnight
    const shown = this.#showsAll.checked ? this.#entries : foldRoutine(this.#entries);
    const items = shown.map((entry) => {
      const key = JSON.stringify([today, entry]);
      return [key, this.#items.get(key) ?? item(entry)];
    });
    this.#items = new Map(items);
    setChildren(this.#card.querySelector("ol"), [...this.#items.values()]);
    this.#card.querySelector(".empty").hidden = shown.length > 0;
  }
}
