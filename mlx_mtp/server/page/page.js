// Connects the controls to the chat, and redraws the page when the chat or the connection changes.

import { answerOf, chat, compare, reset, save, send, stop } from "./chat.js";
import { connection, poll, useKey } from "./connection.js";
import { $, patch } from "./dom.js";
import { drawFigures, drawStatus } from "./panel.js";
import { drawTranscript } from "./transcript.js";

const TROUBLES = {
  offline: "No answer from the server. The page will reconnect when it is back.",
  "wrong key": "That is not the key.",
};
const UNSAVED = "This chat is too long for the browser to keep, so a reload will lose its end.";

let model = sessionStorage.getItem("model") ?? "";
let frame = null;

// However many tokens arrive, the page is drawn once a frame.
function drawSoon() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    const trouble = TROUBLES[connection.state] ?? (chat.unsaved && UNSAVED);
    $("trouble").hidden = !trouble;
    patch($("trouble"), [trouble]);
    drawTranscript();
    drawFigures(chat.turns.at(-1)?.replies.at(-1).timings);
  });
}

function drawButtons() {
  $("send").disabled = $("compare").disabled = Boolean(chat.running);
  $("stop").disabled = !chat.running;
}

// During an outage the form stays as it was, so that a key can be typed meanwhile.
function drawLogin() {
  const hidden = connection.state === "online";
  if (connection.state === "offline" || $("login").hidden === hidden) return;
  $("login").hidden = hidden;
  $(hidden ? "message" : "key").focus();
}

function drawPicker() {
  const names = connection.status?.models.flatMap((each) => each.names);
  if (!names) return;
  if (!names.includes(model)) model = names[0];
  patch($("model"), names.map((name) => new Option(name, name)));
  if ($("model").value !== model) $("model").value = model;
  patch($("model-name"), [model]);
  $("picker").hidden = false;
}

// On a touch screen, the focus would raise a keyboard over the reply.
function focusMessage() {
  if (!matchMedia("(pointer: coarse)").matches) $("message").focus();
}

async function ask(action) {
  const typed = $("message").value.trim() && $("message").value;
  if (chat.running || (action === send && !typed)) return;
  $("message").value = "";
  focusMessage();
  const turn = await action(typed, model);
  if (!answerOf(turn) && chat.turns.includes(turn)) $("message").value ||= typed;
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value.trim());
};
$("ask").onsubmit = (event) => {
  event.preventDefault();
  ask(send);
};
// A click on the buttons, even the second of a double one, leaves the focus in the message.
$("ask").onmousedown = (event) => event.target === $("message") || event.preventDefault();
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask(send);
};
$("compare").onclick = () => ask(compare);
$("stop").onclick = () => {
  stop();
  focusMessage();
};
$("reset").onclick = () => {
  reset();
  focusMessage();
};
$("model").onchange = () => {
  model = $("model").value;
  drawPicker();
};
$("show-panel").onclick = () => {
  $("show-panel").ariaExpanded = document.body.classList.toggle("with-panel");
};

window.onbeforeunload = stop; // or the reply would be kept as one that lost its connection
// This comes before a reload, and before a phone puts the tab away.
document.onvisibilitychange = () => {
  save();
  sessionStorage.setItem("model", model);
  sessionStorage.setItem("message", $("message").value);
};
$("message").value ||= sessionStorage.getItem("message") ?? "";

for (const draw of [drawButtons, drawSoon]) chat.addEventListener("change", draw);
for (const draw of [drawLogin, drawPicker, drawStatus, drawSoon]) {
  connection.addEventListener("change", draw);
}
drawSoon();
poll();
