// The table of actors. Rows are updated in place, which keeps hundreds of them cheap.

import { html, setChildren, setText } from "./dom.js";
import { formatInteger } from "./format.js";

class Row {
  #cells = {
    id: html("td", "id"),
    role: html("td", "role"),
    state: html("td", "state"),
    node: html("td", "node wide"),
    running: html("td", "number"),
    waiting: html("td", "number"),
    pool: html("td", "pool"),
    blocks: html("td", "number wide"),
  };
  #parts = { used: html("span", "used"), cached: html("span", "cached") };
  #bar = html("div", "bar", ...Object.values(this.#parts));
  element = html("tr", "", ...Object.values(this.#cells));

  constructor() {
    this.#bar.setAttribute("role", "img");
    this.#cells.pool.append(this.#bar);
  }

  show(actor) {
    const { total, used, cached, free } = actor.blocks;
    const cells = this.#cells;
    for (const name of ["id", "role", "state", "node"]) setText(cells[name], actor[name]);
    for (const name of ["running", "waiting"]) setText(cells[name], formatInteger(actor[name]));
    setText(cells.blocks, `${formatInteger(used)} / ${formatInteger(total)}`);
    this.element.dataset.state = actor.state;
    cells.id.title = `${actor.role}, process ${actor.pid} on ${actor.node}`;
    const [inUse, inCache, unused] = [used, cached, free].map(formatInteger);
    this.#bar.title = `${inUse} blocks used, ${inCache} cached, ${unused} free`;
    for (const [name, part] of Object.entries(this.#parts)) {
      part.style.width = `${(100 * actor.blocks[name]) / total}%`;
    }
  }
}

function summary(actors) {
  const label = (number, word) => `${formatInteger(number)} ${word}`;
  const count = (role) => label(actors.filter((actor) => actor.role === role).length, role);
  const sum = (name) => label(actors.reduce((all, actor) => all + actor[name], 0), name);
  return `${count("prefill")}, ${count("decode")} · ${sum("running")}, ${sum("waiting")}`;
}

export class ActorTable {
  #card;
  #filter;
  #actors = [];
  #rows = new Map();

  constructor(card) {
    this.#card = card;
    this.#filter = card.querySelector("input");
    this.#filter.addEventListener("input", () => this.show(this.#actors));
  }

  show(actors) {
    const words = this.#filter.value.toLowerCase().split(/\s+/);
    const shown = actors.filter(({ id, role, state, node }) => {
      const text = `${id} ${role} ${state} ${node}`.toLowerCase();
      return words.every((word) => text.includes(word));
    });
    this.#actors = actors;
    this.#rows = new Map(shown.map(({ id }) => [id, this.#rows.get(id) ?? new Row()]));
    for (const actor of shown) this.#rows.get(actor.id).show(actor);
    const elements = [...this.#rows.values()].map((row) => row.element);
    setChildren(this.#card.querySelector("tbody"), elements);
    this.#card.querySelector(".empty").hidden = shown.length > 0;
    setText(this.#card.querySelector(".summary"), summary(actors));
  }
}
