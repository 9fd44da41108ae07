// Shows a growing text as Markdown, with its drafted parts marked. markdown.py is the parser.

import { getJson, nextAnswer } from "./connection.js";
import { copyButton, div, element, patch } from "./dom.js";

const PAUSE_MS = 60; // between redraws, at least
const OPEN_BLOCKS = 2; // more text can join the last block to the one before, as "2" becomes "2."

export class Markdown {
  element = div("markdown");
  #starts = []; // of each block that is shown
  #wanted = { text: "" };
  #drawing = false;

  // Call this as often as the text grows. Redraws keep their own pace, and skip to the newest.
  async show({ text, drafted }, finished) {
    if (!text || (text === this.#wanted.text && finished === this.#wanted.finished)) return;
    this.#wanted = { text, drafted, finished };
    if (this.#drawing) return;
    this.#drawing = true;
    for (let drawn; drawn !== this.#wanted; ) {
      const [wanted, began] = [this.#wanted, performance.now()];
      if (await this.#draw(wanted)) drawn = wanted;
      // A long block is redrawn less often, which leaves time for the model and for clicks.
      const pause = Math.min(1000, Math.max(PAUSE_MS, 8 * (performance.now() - began)));
      await (drawn === wanted ? new Promise((resolve) => setTimeout(resolve, pause)) : nextAnswer());
    }
    this.#drawing = false;
  }

  // Returns whether the server parsed it. A finished text is parsed whole, since a link may be
  // defined far from its use.
  async #draw({ text, drafted, finished }) {
    let kept = Math.max(0, this.#starts.length - OPEN_BLOCKS);
    const startOf = (block) => (block ? this.#starts[block] : 0);
    const body = text.slice(startOf(finished ? 0 : kept));
    const parsed = await getJson("page/markdown", { method: "POST", body }).catch(() => null);
    if (parsed && finished) kept = 0;
    const from = startOf(kept);
    const plain = { tag: "p", start: 0, children: [{ text: text.slice(from), start: 0 }] };
    const [blocks, marks] = [parsed?.blocks ?? [plain], drafted.slice(from)];
    patch(this.element, blocks.flatMap((block) => build(block, marks)), kept);
    this.#starts = [...this.#starts.slice(0, kept), ...blocks.map((block) => from + block.start)];
    return Boolean(parsed);
  }
}

// The nodes for one node of the parser's tree.
function build({ tag, attributes = {}, children, text, start }, marks) {
  if (!tag) return marked(text, marks.slice(start, start + text.length).padEnd(text.length, "0"));
  const made = element(tag, attributes, children.flatMap((child) => build(child, marks)));
  return [tag === "pre" ? div("code", copyButton(), made) : made];
}

function marked(text, marks) {
  return [...marks.matchAll(/0+|1+/g)].map(({ 0: run, index }) => {
    const part = text.slice(index, index + run.length);
    return run[0] === "1" ? element("mark", {}, [part]) : part;
  });
}
