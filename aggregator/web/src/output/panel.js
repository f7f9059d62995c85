// A run's output, with its controls.

import { hasCode } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { bytes } from "../core/format.js";
import { turns } from "../core/poll.js";
import { saveSetting, setting } from "../core/route.js";
import { Panel, button, choice, explain, searchField } from "../parts/controls.js";
import { download } from "./download.js";
import { searchResults } from "./search.js";
import { Viewer } from "./viewer.js";

export class OutputPanel {
  #selector;
  #nextFile;
  #nextSearch;
  #nextDownload;
  /** @type {Viewer | undefined} */
  #viewer;

  #files;
  #follow = h("button", { type: "button", class: "follow", click: () => (this.#viewer?.isFollowing ? this.#viewer.pause() : this.#viewer?.follow()) }, "Follow");
  #panel;
  #saving = h("p", { class: "status", role: "status" });
  #results = h("div");

  /** @param {Api.Selector} selector @param {AbortSignal} signal @param {string} [firstFile] Unless the reader has chosen one. */
  constructor(selector, signal, firstFile) {
    this.#selector = selector;
    this.#files = choice({ name: "file", label: "File", options: { stdout: "stdout", stderr: "stderr" }, fallback: firstFile }, () => {
      this.#keepPlace();
      this.#open();
    });
    const search = searchField("search", "Search: text or /regex/", () => this.#search());
    this.#panel = new Panel("Output", search, this.#files.element, this.#follow, button("Download", () => this.#download()));
    this.element = this.#panel.element;
    this.#nextFile = turns(signal);
    this.#nextSearch = turns(signal);
    this.#nextDownload = turns(signal);
    this.element.classList.add("output");
    this.#open();
  }

  get #file() {
    return { ...this.#selector, file: this.#files.value() };
  }

  #open() {
    const viewer = new Viewer(this.#file, this.#nextFile(), (error) => {
      this.#panel.report(error);
      // Without the right to output, the panel says so and offers nothing.
      this.#panel.tools.hidden = this.#panel.body.hidden = hasCode(error, "PERMISSION_DENIED");
      this.#follow.setAttribute("aria-pressed", String(viewer.isFollowing && !viewer.hasEnded));
      this.#follow.disabled = viewer.hasEnded;
      update(this.#panel.subtitle, viewer.summary);
      if (viewer.isFollowing && setting("at")) this.#keepPlace();
    });
    this.#viewer = viewer;
    this.#panel.body.replaceChildren(this.#saving, this.#results, viewer.element);
    void (/^\d{1,15}$/.test(setting("at")) ? viewer.goTo(Number(setting("at")), setting("mark")) : viewer.follow());
    this.#search();
  }

  /** Writes a place in the file into the address, or takes it out. @param {number} [offset] @param {string} [words] */
  #keepPlace(offset, words = "") {
    saveSetting("at", String(offset ?? ""));
    saveSetting("mark", words);
    // An offset means nothing in another attempt or file.
    saveSetting("of", offset === undefined ? "" : (this.#selector.run ?? ""));
    if (offset !== undefined) saveSetting("file", this.#file.file);
  }

  #search() {
    const [signal, words] = [this.#nextSearch(), setting("search")];
    const open = (/** @type {number} */ offset, /** @type {string} */ found) => {
      this.#keepPlace(offset, found);
      void this.#viewer?.goTo(offset, found);
    };
    this.#results.replaceChildren(words && searchResults(this.#file, words, signal, open));
  }

  async #download() {
    const signal = this.#nextDownload();
    const cancel = () => {
      this.#nextDownload();
      update(this.#saving);
    };
    const progress = (size = 0) => update(this.#saving, `Downloading… ${size ? bytes(size) : ""} `, button("Cancel", cancel, "plain"));
    progress();
    const outcome = await download(this.#file, signal, progress).catch((error) => `Nothing was saved. ${explain(error)}`);
    if (!signal.aborted) update(this.#saving, outcome);
  }
}
