// anywidget loads a single module. This one links the others, which arrive as text, through blob URLs.

/** @param {{model: import("./messages.js").Model, el: HTMLElement}} widget */
async function render({ model, el }) {
  const sources = model.get("modules");
  /** @type {Record<string, string>} */
  const urls = {};
  /** @type {(name: string) => string} */
  const linkModule = (name) => {
    if (!urls[name]) {
      const source = sources[name].replace(/^(import .*|\}) from "\.\/(.+)";$/gm, (_, bindings, file) => {
        return `${bindings} from "${linkModule(file)}";`;
      });
      const blob = new Blob([source, `//# sourceURL=${name}`], { type: "text/javascript" });
      urls[name] = URL.createObjectURL(blob);
    }
    return urls[name];
  };
  /** @type {typeof import("./main.js")} */
  const { startDashboard } = await import(linkModule("main.js"));
  return startDashboard(model, el);
}

export default { render };
