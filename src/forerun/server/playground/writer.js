// Writes text into an element as it arrives, and moves what is between Markdown's fences into code blocks.

import { fromTemplate, make } from "./dom.js";

// A fence may be indented to any depth, or follow a list's marker, since models put code into lists.
const OPENING = /^([ \t]*(?:(?:[-*+]|\d+[.)]) +)?)(`{3,}(?!.*`)|~{3,})(.*)$/;
const CLOSING = /^([ \t]*)(`+|~+)$/;
const LONGEST_FENCE_LINE = 200;

export class Writer {
  #root;
  #block = null; // the open one: its `code` element, its `fence` and that fence's `indent`
  #line = "";
  #nodes = []; // those of the line, which shows at once and is taken back if it turns out to be a fence

  constructor(root) {
    this.#root = root;
  }

  write(text, guessed) {
    for (const [part] of text.matchAll(/[^\n]*\n|[^\n]+/g)) {
      const indent = (this.#block?.indent ?? 0) - this.#line.length;
      const dedented = indent > 0 && !this.#line.trim() ? part.replace(RegExp(`^[ \t]{0,${indent}}`), "") : part;
      this.#line += part;
      if (dedented) this.#nodes.push(this.#append(dedented, guessed));
      if (part.endsWith("\n")) this.#endLine();
    }
  }

  /** The last line may close a block without a newline. */
  end() {
    if (this.#block) this.#endLine();
  }

  #append(text, guessed) {
    const parent = this.#block?.code ?? this.#root;
    const className = guessed ? "guessed" : "supplied";
    if (parent.lastChild?.className !== className) parent.append(make("span", { className }));
    return parent.lastChild.appendChild(new Text(text));
  }

  #endLine() {
    const line = this.#line.length > LONGEST_FENCE_LINE ? "" : this.#line.trimEnd();
    const [, before, fence, label] = line.match(this.#block ? CLOSING : OPENING) ?? [];
    if (fence && !this.#block) {
      this.#takeLineBack();
      if (before.trim()) this.#append(before, false);
      this.#block = { code: addBlock(this.#root, label.trim()), fence, indent: before.length };
    } else if (fence?.startsWith(this.#block.fence) && before.length <= this.#block.indent + 3) {
      this.#takeLineBack();
      this.#block = null;
    }
    this.#line = "";
    this.#nodes = [];
  }

  #takeLineBack() {
    for (const node of this.#nodes) (node.parentNode.childNodes.length > 1 ? node : node.parentNode).remove();
  }
}

function addBlock(root, label) {
  const block = root.appendChild(fromTemplate("code"));
  const [code, copy] = ["code", "button"].map((tag) => block.querySelector(tag));
  block.querySelector("span").textContent = label;
  copy.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent.replace(/\r?\n$/, "")); // or a shell would run it
      copy.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // Plain HTTP from another machine gets no clipboard.
      copy.textContent = "Selected";
    }
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  };
  return code;
}
