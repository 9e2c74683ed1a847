// Keeps the end of a scrolling box in view, unless the reader has scrolled up.

const TOLERANCE = 4; // pixels; positions are fractional when the page is zoomed

export class ScrollFollower {
  #box;
  #isFollowing = true;
  #top = 0;
  #height = 0; // of the content that the reader last saw; it may have grown since
  // It runs after a frame's scroll events, and so never undoes a scroll that it has not heard of.
  #sizes = new ResizeObserver(() => this.#update());

  constructor(box) {
    this.#box = box;
    this.#sizes.observe(box);
    box.addEventListener("scroll", () => {
      const end = Math.min(this.#height, box.scrollHeight);
      // Being short of the end proves nothing, since the box may have shrunk.
      if (box.scrollTop + box.clientHeight >= end - TOLERANCE) this.#isFollowing = true;
      else if (box.scrollTop < this.#top) this.#isFollowing = false;
      this.#top = box.scrollTop;
    });
  }

  /** Adds an element, and follows again. */
  append(element) {
    this.#box.append(element);
    this.#sizes.observe(element);
    this.#isFollowing = true;
  }

  clear() {
    for (const element of this.#box.children) this.#sizes.unobserve(element);
    this.#box.replaceChildren();
  }

  #update() {
    const box = this.#box;
    if (this.#isFollowing) box.scrollTop = box.scrollHeight;
    [this.#top, this.#height] = [box.scrollTop, box.scrollHeight];
  }
}
