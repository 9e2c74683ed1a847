// The chat box. The conversation lives in this tab only.

import { html } from "./dom.js";
import { formatDuration, formatInteger } from "./format.js";
import { ServerError, streamChat } from "./server.js";
import { PendingImages, thumbnail } from "./pending_images.js";

class Answer {
  #reasoningText = html("p", "text");
  #reasoning = html("details", "reasoning", html("summary", "", "Reasoning"), this.#reasoningText);
  #content = html("p", "text content");
  #note = html("p", "note", "Waiting for the first token…");
  #began = performance.now();
  #firstToken;
  #tokens;
  #hitTokenLimit = false;
  element = html("div", "answer", this.#reasoning, this.#content, this.#note);

  constructor() {
    this.#reasoning.hidden = this.#reasoning.open = true;
    this.element.setAttribute("aria-busy", "true"); // or a screen reader announces every token
  }

  get text() {
    return this.#content.textContent;
  }

  add({ choices: [choice], usage }) {
    this.#firstToken ??= (performance.now() - this.#began) / 1000;
    this.#tokens = usage?.completion_tokens ?? this.#tokens;
    this.#hitTokenLimit ||= choice?.finish_reason === "length";
    this.#note.textContent = "";
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (content) this.#content.append(content);
    if (reasoning) {
      this.#reasoningText.append(reasoning);
      this.#reasoning.hidden = false;
    }
  }

  finish() {
    const seconds = (performance.now() - this.#began) / 1000;
    const tokens = `${formatInteger(this.#tokens)} ${this.#tokens === 1 ? "token" : "tokens"}`;
    const first = formatDuration(this.#firstToken);
    const note = `${tokens} in ${formatDuration(seconds)} · first after ${first}`;
    this.end(this.#hitTokenLimit ? `${note} · reached the token limit` : note);
  }

  fail(error) {
    const reason =
      error instanceof ServerError ? error.message : "the connection to the server failed";
    this.#note.classList.add("error");
    this.end(`Error: ${reason}`);
  }

  end(note) {
    this.#note.textContent = note;
    this.element.removeAttribute("aria-busy");
  }
}

function contentOf(text, images) {
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

export class Chat {
  #log;
  #pending;
  #fields;
  #messages = [];
  #running = null; // the AbortController of the answer under way

  constructor(card) {
    const form = card.querySelector("form");
    this.#log = card.querySelector("[role=log]");
    this.#fields = form.elements;
    this.#pending = new PendingImages(card);
    // An image takes up its space only once it has loaded.
    this.#log.addEventListener("load", () => (this.#log.scrollTop = this.#log.scrollHeight), true);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    this.#fields.message.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    });
    card.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.#running?.abort();
    });
    this.#fields.stop.addEventListener("click", () => this.#running?.abort());
    card.querySelector("[name=clear]").addEventListener("click", () => this.#clear());
  }

  #clear() {
    this.#running?.abort();
    this.#messages = [];
    this.#pending.take();
    this.#log.replaceChildren();
    this.#fields.message.focus();
  }

  async #send() {
    const { message, temperature, limit } = this.#fields;
    await this.#pending.ready;
    if (this.#running || (!message.value.trim() && this.#pending.isEmpty)) return;
    const [text, images] = [message.value, this.#pending.take()];
    const earlier = this.#messages; // Clear replaces it, so an aborted turn cannot come back
    const question = { role: "user", content: contentOf(text, images) };
    const body = {
      messages: [...earlier, question],
      temperature: temperature.valueAsNumber,
      max_tokens: limit.value ? limit.valueAsNumber : null,
    };
    const answer = new Answer();
    message.value = "";
    if (images.length) this.#log.append(html("div", "sent-images", ...images.map(thumbnail)));
    if (text) this.#log.append(html("p", "text question", text));
    this.#log.append(answer.element);
    this.#log.scrollTop = this.#log.scrollHeight;

    const hasFailed = !(await this.#stream(body, answer));
    if (hasFailed) {
      message.value ||= text;
      if (this.#pending.isEmpty) for (const image of images) this.#pending.add(image);
    } else if (answer.text) {
      // Turns are kept in pairs, since many chat templates insist that the roles alternate.
      earlier.push(question, { role: "assistant", content: answer.text });
    }
  }

  /** False if the answer failed. An answer that the user stops is no failure. */
  async #stream(body, answer) {
    const running = new AbortController();
    this.#setRunning(running);
    try {
      for await (const chunk of streamChat(body, running.signal)) {
        this.#keepScrolledToEnd(() => answer.add(chunk));
      }
      this.#keepScrolledToEnd(() => answer.finish());
      return true;
    } catch (error) {
      const { aborted } = running.signal;
      this.#keepScrolledToEnd(() => (aborted ? answer.end("Stopped") : answer.fail(error)));
      return aborted;
    } finally {
      this.#setRunning(null);
    }
  }

  #setRunning(running) {
    const { message, send, stop } = this.#fields;
    // A disabled button would take the keyboard's focus with it.
    if (document.activeElement === (running ? send : stop)) message.focus();
    this.#running = running;
    send.disabled = Boolean(running);
    stop.disabled = !running;
  }

  /** Keeps the end in view across a change, unless the reader has scrolled up. */
  #keepScrolledToEnd(change) {
    const log = this.#log;
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    change();
    if (wasAtEnd) log.scrollTop = log.scrollHeight;
  }
}
