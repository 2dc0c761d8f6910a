// Drawing and editing, with the previews as they come.
import { events } from "./api.js";
import { curl } from "./curl.js";
import { element, filledIn, find, fromBase64, offer } from "./dom.js";
import { checkPicture, freeName, onFiles, preview, withFreeName } from "./files.js";
import { onSubmit, showError } from "./run.js";

const editing = find("#edit");
let source = null;

function setSource(file) {
  source = file;
  find(".source .shown").replaceChildren(preview(file));
  showError(editing, null);
}

function asForm(fields, image) {
  if (!image) throw new Error("Choose a picture first, or draw one and press “Edit this”.");
  const body = new FormData();
  for (const pair of Object.entries({ ...fields, image })) body.append(...pair);
  return body;
}

function offerPicture(form, file) {
  offer(form, file);
  form.elements.again.hidden = !file;
  form.elements.again.onclick = () => {
    setSource(file);
    location.hash = "edit";
  };
}

const isLast = (event) => event.type.endsWith(".completed");

function connect(form, path, stem, bodyOf) {
  onSubmit(form, async (run) => {
    const fields = { ...filledIn(form, "model", "prompt", "size", "num_inference_steps"), seed: run.seed };
    const image = source, name = freeName(`${stem}-${run.seed}.png`);
    for await (const event of events(path, bodyOf({ ...fields, stream: true, partial_images: 3 }, image), run.signal, isLast)) {
      if (!run.isShown) {
        run.show(curl(path, bodyOf({ ...fields, response_format: "file" }, image), { output: name }));
        find(".caption", form).replaceWith(run.caption);
        find(".strip", form).replaceChildren();
        offerPicture(form, null);
      }
      const picture = { src: `data:image/${event.output_format};base64,${event.b64_json}`, alt: fields.prompt };
      find(".result", form).replaceChildren(element("img", picture));
      find(".strip", form).append(element("img", picture));
      if (isLast(event)) {
        offerPicture(form, new File([fromBase64(event.b64_json)], name, { type: `image/${event.output_format}` }));
        run.time(event.timings);
      }
    }
  });
}

connect(find("#draw"), "v1/images/generations", "drawn", (fields) => fields);
connect(editing, "v1/images/edits", "edited", asForm);
onFiles(editing, ([file]) =>
  checkPicture(file).then(() => setSource(withFreeName(file)), (error) => showError(editing, error.message)),
);
