// The chat box. The conversation lives in this tab only.

import { html } from "./dom.js";
import { formatDuration, formatInteger } from "./format.js";
import { PendingImages, thumbnail } from "./pending_images.js";
import { ScrollFollower } from "./scroll_follower.js";
import { ServerError, streamChat } from "./server.js";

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

/** Whether the same message would be refused again, at any time and with any settings. */
function refusesMessage(error) {
  return [400, 413].includes(error?.status) && !["temperature", "max_tokens"].includes(error.field);
}

export class Chat {
  #log;
  #pending;
  #fields;
  #messages = [];
  #running = null; // the AbortController of the answer under way

  constructor(card) {
    const form = card.querySelector("form");
    this.#log = new ScrollFollower(card.querySelector("[role=log]"));
    this.#fields = form.elements;
    this.#pending = new PendingImages(card);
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
    this.#log.clear();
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
    const turn = html("div", "turn", answer.element);
    if (text) turn.prepend(html("p", "text question", text));
    if (images.length) turn.prepend(html("div", "sent-images", ...images.map(thumbnail)));
    message.value = "";
    this.#log.append(turn);

    const error = await this.#stream(body, answer);
    if (earlier !== this.#messages) return;
    // Turns are kept whole or not at all, since many chat templates insist that roles alternate.
    if (answer.text && !error) earlier.push(question, { role: "assistant", content: answer.text });
    else this.#leaveOut(turn, text, images, error);
  }

  /** Says that a turn is not part of the conversation, and offers its question again. */
  #leaveOut(turn, text, images, error) {
    const isRestored = this.#pending.isEmpty && !refusesMessage(error);
    if (isRestored) for (const image of images) this.#pending.add(image);
    this.#fields.message.value ||= text;
    const lost = images.length && !isRestored ? " Its images were not attached again." : "";
    turn.classList.add("left-out");
    turn.append(html("p", "notice", `The model will not see this turn.${lost}`));
  }

  /** Returns the error, if the answer failed. An answer that the user stops is no failure. */
  async #stream(body, answer) {
    const running = new AbortController();
    this.#setRunning(running);
    try {
      for await (const chunk of streamChat(body, running.signal)) answer.add(chunk);
      answer.finish();
    } catch (error) {
      if (!running.signal.aborted) {
        answer.fail(error);
        return error;
      }
      answer.end("Stopped");
    } finally {
      this.#setRunning(null);
    }
    return null;
  }

  #setRunning(running) {
    const { message, send, stop } = this.#fields;
    // A disabled button would take the keyboard's focus with it.
    if (document.activeElement === (running ? send : stop)) message.focus();
    this.#running = running;
    send.disabled = Boolean(running);
    stop.disabled = !running;
  }
}
