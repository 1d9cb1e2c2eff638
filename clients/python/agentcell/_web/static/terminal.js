// One cell's commands and their output.

import { Refusal, follow } from "./api.js";
import { $, action, atEnd, make, pause, size } from "./dom.js";

const MOST_CHARACTERS = 100_000;
const MOST_PIECES = 2000;
const MOST_RUNNING = 3; // A browser opens six connections to a server, and the rest of the page needs some.
let shown = null;
let running = 0;

export class Terminal {
  #log = make("div", "");
  #length = 0;
  #history = [];
  #recalled = 0;
  #stopper = null;

  constructor(cell, onDone) {
    Object.assign(this, { cell, onDone });
  }

  show() {
    shown = this;
    $("output").replaceChildren(this.#log);
    $("output").scrollTop = $("output").scrollHeight;
    this.#drawButtons();
  }

  #drawButtons() {
    if (shown !== this) return;
    $("start").hidden = Boolean(this.#stopper);
    $("stop").hidden = !this.#stopper;
  }

  #print(...pieces) {
    atEnd($("output"), () => {
      for (const piece of pieces) {
        this.#log.append(piece);
        this.#length += piece.textContent.length;
      }
      const tooMuch = () => this.#length > MOST_CHARACTERS || this.#log.childElementCount > MOST_PIECES;
      while (this.#log.firstChild !== this.#log.lastChild && tooMuch()) {
        this.#length -= this.#log.firstChild.textContent.length;
        this.#log.firstChild.remove();
      }
    });
  }

  async run(line) {
    if (this.#stopper) return;
    if (running >= MOST_RUNNING) throw new Error(`${running} commands are running. Stop one, or end its line with &.`);
    $("line").value = "";
    this.#recalled = this.#history.push(line);
    this.#print(make("div", "command", line));
    this.#stopper = new AbortController();
    this.#drawButtons();
    running += 1;
    try {
      const [path, body] = [`cells/${encodeURIComponent(this.cell)}/exec`, { argv: ["sh", "-c", line], stream: true }];
      for await (const batch of follow("POST", path, body, this.#stopper.signal)) {
        this.#print(...batch.slice(-MOST_PIECES).flatMap(render));
        await pause(0); // Or a flood would leave no turn for the Stop button.
      }
    } catch (error) {
      this.#print(make("div", "ending failed", error.name === "AbortError" ? "stopped" : error.message));
    }
    running -= 1;
    this.#stopper = null;
    this.#drawButtons();
    await this.onDone();
  }

  stop() {
    this.#stopper?.abort();
  }

  recall(step) {
    this.#recalled = Math.min(Math.max(this.#recalled + step, 0), this.#history.length);
    $("line").value = this.#history[this.#recalled] ?? "";
  }
}

function render({ stream, data, result, error }) {
  if (error) return make("div", "ending failed", new Refusal(error).message);
  if (!result) return data ? make("span", stream, data.replace(/\r\n?/g, "\n")) : [];
  const ms = result.duration_ms;
  const facts = [
    result.signal ? `signal ${result.signal}` : `exit ${result.exit_code}`,
    result.oom_killed && "out of memory",
    result.changes_full && "changes_size exceeded",
    ms < 1000 ? `${ms.toFixed(0)} ms` : `${(ms / 1000).toFixed(1)} s`,
    size(result.peak_memory),
    result.background && "left processes running",
  ];
  const denied = ({ target, reason, allow }) => `denied ${target}: ${reason}${allow ? ` (${allow})` : ""}`;
  return [
    ...result.denials.map((denial) => make("div", "ending failed", denied(denial))),
    make("div", result.exit_code ? "ending failed" : "ending", facts.filter(Boolean).join(" · ")),
  ];
}

$("run").onsubmit = action(() => $("line").value.trim() && shown.run($("line").value));
$("stop").onclick = () => shown.stop();
$("line").onkeydown = (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (step) {
    event.preventDefault();
    shown.recall(step);
  } else if (event.ctrlKey && event.key === "c" && !String(getSelection())) {
    shown.stop();
  }
};
