// Drawing and editing, with the previews as they come.
import { curl, events } from "./api.js";
import { element, filledIn, find, onSubmit } from "./dom.js";
import { report } from "./report.js";

let source = null;

function setSource(file) {
  source = file;
  find("#edit .source img")?.remove();
  find("#edit .source").append(element("img", { src: URL.createObjectURL(file), alt: file.name }));
}

function asForm(fields) {
  if (!source) throw new Error("Choose a picture first, or draw one and press “Edit this”.");
  const body = new FormData();
  for (const pair of Object.entries({ ...fields, image: source })) body.append(...pair);
  return body;
}

function offer(form, base64) {
  const link = find("a", form), bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  const file = new File([bytes], link.download, { type: "image/png" });
  link.href = URL.createObjectURL(file);
  link.hidden = form.elements.again.hidden = false;
  form.elements.again.onclick = () => {
    setSource(file);
    location.hash = "edit";
  };
}

function connect(form, path, bodyOf) {
  onSubmit(form, async (signal) => {
    const fields = filledIn(form, "model", "prompt", "size", "num_inference_steps", "seed");
    const body = bodyOf({ ...fields, stream: true, partial_images: 3 }), finish = report(curl(path, body));
    find(".strip", form).replaceChildren();
    for await (const event of events(path, body, signal)) {
      const picture = { src: `data:image/${event.output_format};base64,${event.b64_json}`, alt: fields.prompt };
      find(".result", form).replaceChildren(element("img", picture));
      find(".strip", form).append(element("img", picture));
      if (event.type.endsWith(".completed")) {
        offer(form, event.b64_json);
        finish(event.timings);
      }
    }
  });
}

connect(find("#draw"), "v1/images/generations", (fields) => fields);
connect(find("#edit"), "v1/images/edits", asForm);
find("#edit").elements.file.addEventListener("change", ({ target }) => target.files[0] && setSource(target.files[0]));
