// Draws the conversation, and alone decides where it is scrolled to.

import { chat, ranToEnd } from "./chat.js";
import { connection } from "./connection.js";
import { $, bar, copy, copyButton, div, element, patch } from "./dom.js";
import { Markdown } from "./markdown.js";
import { downloadNote, speedOf } from "./panel.js";

const COMPARED = ["No drafts", "With drafts"];
const COPIED_MS = 1500;

let views = [];

export function drawTranscript() {
  if (views.length && views[0].turn !== chat.turns[0]) {
    views = [];
    $("turns").replaceChildren();
  }
  views.at(-1)?.draw(); // the earlier turns no longer change
  for (const turn of chat.turns.slice(views.length)) {
    const view = new TurnView(turn);
    views.push(view);
    $("turns").append(view.element);
    view.draw();
    following = true;
  }
}

class TurnView {
  #replies = [];

  constructor(turn) {
    this.turn = turn;
    this.columns = div(turn.compared ? "pair" : "");
    this.result = div("result");
    this.element = div("turn", div("user", turn.question), this.columns, this.result);
  }

  draw() {
    const { replies, compared } = this.turn;
    replies.forEach((reply, index) => {
      if (!this.#replies[index]) {
        this.#replies[index] = new ReplyView(reply, compared && COMPARED[index]);
        this.columns.append(this.#replies[index].element);
      }
      this.#replies[index].draw();
    });
    patch(this.result, [ranToEnd(replies[1]) && comparison(...replies)]);
  }
}

class ReplyView {
  #reasoning = new Markdown();
  #content = new Markdown();
  #note = div("note");

  constructor(reply, title) {
    this.reply = reply;
    const summary = element("summary", {}, ["Reasoning"]);
    this.fold = element("details", { class: "reasoning", open: "" }, [summary, this.#reasoning.element]);
    this.copy = copyButton();
    const heading = div("author", title && element("strong", {}, [`${title}: `]), reply.model);
    const text = div("text", this.#content.element);
    this.element = div("reply", heading, this.fold, text, div("footer", this.#note, this.copy));
    this.element.onclick = ({ target }) => target.matches(".copy") && this.#copy(target);
  }

  draw() {
    const { reasoning_content: reasoning, content, end } = this.reply;
    this.#reasoning.show(reasoning, Boolean(end));
    this.#content.show(content, Boolean(end));
    this.fold.hidden = !reasoning.text;
    this.copy.hidden = !(end && content.text);
    this.element.ariaBusy = !end;
    patch(this.#note, [counts(this.reply), ...(end ? [ending(this.reply)] : waiting(this.reply))]);
  }

  #copy(button) {
    const code = button.parentElement.querySelector("pre");
    const copied = copy(code ? code.textContent : this.reply.content.text);
    button.textContent = copied ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  }
}

function counts({ timings }) {
  if (!timings) return null;
  const speed = speedOf(timings.predicted_n, timings.predicted_per_second);
  return `${speed}, ${timings.draft_n_accepted} of ${timings.draft_n} drafts accepted`;
}

function ending({ end, advice }) {
  if (end === "stopped") return div("", "Stopped.");
  return advice && div(end === "cut" ? "" : "error", advice);
}

// What a running reply waits for, if anything.
function waiting({ model, timings, progress }) {
  const { state, status } = connection;
  if (state === "offline") return [div("error", "Waiting for the server to answer…")];
  if (timings) return [];
  if (progress) return ["Reading the prompt…", bar(progress.processed, progress.total)];
  const loading = status?.models.find(({ names }) => names.includes(model))?.state === "loading";
  return loading ? ["Loading the model…", ...status.downloads.map(downloadNote)] : ["Waiting…"];
}

function comparison(plain, drafted) {
  const same = ["reasoning_content", "content"].every((name) => plain[name].text === drafted[name].text);
  const texts = same ? "The text is the same." : "The texts differ.";
  if (!drafted.timings.draft_n) return `Nothing was drafted, so there is no speed-up. ${texts}`;
  const [before, after] = [plain, drafted].map((reply) => reply.timings.predicted_per_second);
  const speeds = `${after.toFixed(1)} tokens/s with drafts and ${before.toFixed(1)} without`;
  const unfair = plain.hadCompany || drafted.hadCompany;
  const ratio = unfair ? ", but other requests ran meanwhile" : `: ${(after / before).toFixed(2)}×`;
  return `${speeds}${ratio}. ${texts}`;
}

// The view follows the end of the chat, whatever changes its size. Scrolling up lets go of the
// end, and scrolling back to it, or asking something, takes hold again.
let following = true;
let lastTop = 0;

$("chat").onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = $("chat");
  if (scrollHeight - scrollTop - clientHeight < 4) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
};

const resizes = new ResizeObserver(() => {
  if (following) $("chat").scrollTop = $("chat").scrollHeight;
  lastTop = $("chat").scrollTop;
});
resizes.observe($("chat"));
resizes.observe($("turns"));
