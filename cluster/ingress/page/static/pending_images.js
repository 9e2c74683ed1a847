// The images that wait to go with the next message. They are chosen, pasted or dropped.

import { html } from "./dom.js";

/** `image` has a file's name and its data URL. */
export function thumbnail(image) {
  return Object.assign(html("img", "thumbnail"), { src: image.url, alt: image.name });
}

async function read(file) {
  const image = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  await thumbnail(image).decode(); // a file's type comes from its name alone
  return image;
}

export class PendingImages {
  #element;
  #problem;
  #fields;
  #images = [];
  /** Settles once every file so far has been read, in the order in which they came. */
  ready = Promise.resolve();

  constructor(card) {
    this.#element = card.querySelector(".attachments");
    this.#problem = card.querySelector(".attachment-error");
    this.#fields = card.querySelector("form").elements;
    const { attach, files, message } = this.#fields;
    attach.addEventListener("click", () => files.click());
    files.addEventListener("change", () => {
      this.#addFiles([...files.files]);
      files.value = ""; // or the same file could not be chosen again
    });
    message.addEventListener("paste", (event) => {
      // Office programs put a picture of the copied text beside it.
      if (event.clipboardData.types.includes("text/rtf")) return;
      this.#accept(event, event.clipboardData);
    });
    card.addEventListener("drop", (event) => this.#accept(event, event.dataTransfer));
    card.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
  }

  get isEmpty() {
    return !this.#images.length;
  }

  /** Empties it, and returns what it held. */
  take() {
    this.#element.replaceChildren();
    this.#problem.textContent = "";
    return this.#images.splice(0);
  }

  add(image) {
    const button = html("button", "", thumbnail(image));
    button.type = "button";
    button.title = button.ariaLabel = `Remove ${image.name}`;
    button.addEventListener("click", () => {
      this.#images.splice(this.#images.indexOf(image), 1);
      button.remove();
      this.#fields.message.focus();
    });
    this.#images.push(image);
    this.#element.append(button);
  }

  #accept(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    this.#addFiles([...files]);
  }

  #addFiles(files) {
    this.#problem.textContent = "";
    this.#fields.message.focus();
    for (const file of files) this.ready = this.ready.then(() => this.#addFile(file));
  }

  async #addFile(file) {
    const isImage = this.#fields.files.accept.split(",").includes(file.type);
    const image = isImage && (await read(file).catch(() => null));
    const error = isImage ? "cannot be read as an image" : "is not a JPEG, PNG, WebP or GIF file";
    if (image) this.add(image);
    else this.#problem.append(html("p", "", `${file.name} ${error}`));
  }
}
