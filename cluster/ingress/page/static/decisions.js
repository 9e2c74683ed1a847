// The controller's latest decisions.

import { html, setChildren } from "./dom.js";
import { formatTime } from "./format.js";

function item({ time, kind, actor, reason }) {
  const date = new Date(time * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} `;
  return html(
    "li",
    "",
    html("time", "", day + formatTime(date)),
    html("span", "kind", kind),
    html("span", "id", actor),
    html("span", "reason", reason),
  );
}

export class DecisionList {
  #card;
  #items = new Map();

  constructor(card) {
    this.#card = card;
  }

  show(decisions) {
    const today = new Date().toDateString(); // in the key, so that items gain their day at midnight
    const entries = decisions.map((decision) => {
      const key = JSON.stringify([today, decision]);
      return [key, this.#items.get(key) ?? item(decision)];
    });
    this.#items = new Map(entries.reverse());
    setChildren(this.#card.querySelector("ol"), [...this.#items.values()]);
    this.#card.querySelector(".empty").hidden = decisions.length > 0;
  }
}
