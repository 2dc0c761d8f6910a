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
}

export function filledIn(form, ...names) {
  const inputs = names.map((name) => form.elements[name]).filter((input) => input?.value);
  return Object.fromEntries(inputs.map((input) => [input.name, input.type === "number" ? +input.value : input.value]));
}

export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

// Has a form's Save link give this file, or hides it if there is none.
export function offer(form, file) {
  const link = find("a.button", form);
  URL.revokeObjectURL(link.href);
  Object.assign(link, { hidden: !file }, file && { href: URL.createObjectURL(file), download: file.name });
}
