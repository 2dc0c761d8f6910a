// Strings become text nodes, never markup: that is what keeps a model's output and a user's text harmless.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const find = (selector, root = document) => root.querySelector(selector);

export function setOptions(select, values) {
  const chosen = select.value;
  if ([...select.options].map((option) => option.value).join("\n") === values.join("\n")) return;
  select.replaceChildren(...values.map((value) => new Option(value, value, false, value === chosen)));
  select.dispatchEvent(new Event("change"));
}

export function filledIn(form, ...names) {
  const inputs = names.map((name) => form.elements[name]).filter((input) => input?.value);
  return Object.fromEntries(inputs.map((input) => [input.name, input.type === "number" ? +input.value : input.value]));
}

// While `work` runs, the form's button stops it. `work` gets the signal for that.
export function onSubmit(form, work) {
  const button = find(".primary", form), error = find(".error", form), label = button.textContent;
  let running = null;
  form.elements.prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running && !button.disabled) form.requestSubmit();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return running.abort();
    running = new AbortController();
    [error.hidden, button.textContent] = [true, "Stop"];
    form.classList.add("busy");
    try {
      await work(running.signal);
    } catch (failure) {
      [error.hidden, error.textContent] = [running.signal.aborted, failure.message];
    }
    [running, button.textContent] = [null, label];
    form.classList.remove("busy");
  });
}
