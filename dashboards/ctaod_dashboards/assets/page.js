"use strict";

const dataOf = (element) => JSON.parse(element.querySelector(":scope > script[type='application/json']").textContent);
const { theme, palette } = dataOf(document.body);
const AXIS_ROOM = 68;
const LEGEND_ENTRY = 120;

function save(url, name) {
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
}

function whenResized(element, draw) {
  let width = 0;
  new ResizeObserver(() => {
    if (element.clientWidth && element.clientWidth !== width) {
      width = element.clientWidth;
      requestAnimationFrame(draw);
    }
  }).observe(element);
}

function setUpFigure(figure) {
  const [variants, plot, picker] = [dataOf(figure), figure.querySelector(".plot"), figure.querySelector("select")];
  let drawn = Promise.resolve();

  function draw() {
    const [spec, width] = [structuredClone(variants[picker?.selectedIndex ?? 0]), plot.clientWidth];
    const config = { ...theme, legend: { ...theme.legend, columns: Math.max(Math.floor((width - AXIS_ROOM) / LEGEND_ENTRY), 1) } };
    if (spec.vconcat) {
      spec.vconcat.forEach((panel) => (panel.width = width - AXIS_ROOM));
    } else {
      Object.assign(spec, { width, autosize: { type: "fit-x", contains: "padding" } });
    }
    // `ast` interprets Vega's expressions, since the page's policy forbids compiling them.
    const options = { config, mode: "vega-lite", renderer: "svg", actions: false, ast: true };
    drawn = drawn.then((earlier) => (earlier?.finalize(), vegaEmbed(plot, spec, options)));
  }

  whenResized(plot, draw);
  picker?.addEventListener("change", draw);
  for (const button of figure.querySelectorAll("[data-format]")) {
    const format = button.dataset.format;
    button.addEventListener("click", async () =>
      save(await (await drawn).view.toImageURL(format, format === "png" ? 4 : 1), `${figure.dataset.name}.${format}`));
  }
}

function setUpTable(table) {
  for (const button of table.querySelectorAll("[data-suffix]")) {
    const suffix = button.dataset.suffix;
    // Excel reads a CSV file as UTF-8 only if it starts with a byte order mark.
    const file = () => new Blob([suffix === "csv" ? "\ufeff" : "", dataOf(table)[suffix]]);
    button.addEventListener("click", () => save(URL.createObjectURL(file()), `${table.dataset.name}.${suffix}`));
  }
}

function shape(parent, tag, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.textContent = text;
  return element;
}

function setUpGallery(gallery) {
  const [samples, panels, picker] = [dataOf(gallery), gallery.querySelector(".panels"), gallery.querySelector("select")];
  const [least, labelled] = gallery.querySelectorAll("input");
  const classes = [...new Set(samples.flatMap((each) => each.panels.flatMap((panel) => panel.boxes.map((box) => box[4]))))];

  function draw() {
    const { width, height, jpeg, image, panels: shown } = samples[picker?.selectedIndex ?? 0];
    gallery.querySelector("output").value = Number(least.value).toFixed(2);
    gallery.querySelector(".image-name").textContent = image;
    panels.replaceChildren(...shown.map(() => document.createElement("div")));
    shown.forEach(({ title, boxes }, number) => {
      const [panel, kept] = [panels.children[number], boxes.filter((box) => box[5] >= least.value)];
      const heading = `${title}: ${kept.length} ${kept.length === 1 ? "box" : "boxes"}`;
      Object.assign(panel.appendChild(document.createElement("h4")), { textContent: heading, title: heading });
      const picture = shape(panel, "svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": heading });
      shape(picture, "image", { href: `data:image/jpeg;base64,${jpeg}`, width, height, preserveAspectRatio: "none" });
      const letter = 11 * Math.max(width / picture.clientWidth, height / picture.clientHeight);
      const taken = [];
      for (const [left, top, right, bottom, name, score] of kept) {
        const place = { x: left, y: top, width: Math.max(right - left, 0), height: Math.max(bottom - top, 0) };
        const text = number ? `${name} ${score.toFixed(2)}` : name;
        shape(picture, "rect", { ...place, stroke: "white", "stroke-width": 3.5 });
        const box = shape(picture, "rect", { ...place, class: "box", stroke: palette[classes.indexOf(name) % palette.length], "stroke-width": 2 });
        shape(box, "title", {}, text);
        const length = 0.55 * letter * text.length;
        const [x, y] = [Math.max(Math.min(left, width - length), 0), Math.max(top - letter / 3, letter)];
        // A label that would cover a better one is left to its tooltip.
        const covers = (other) => Math.abs(other.y - y) < letter && x < other.x + other.length && other.x < x + length;
        if (labelled.checked && !taken.some(covers)) taken.push({ x, y, length, text });
      }
      taken.forEach(({ x, y, text }) => shape(picture, "text", { x, y, "font-size": letter, "stroke-width": letter / 4 }, text));
    });
  }

  whenResized(panels, draw);
  gallery.addEventListener("input", draw);
}

function setUpCommand(command) {
  const button = command.querySelector("button");
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(command.querySelector("code"));
    // The clipboard's own interface is closed to a page in MLflow's frame, or on plain HTTP.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  });
}

document.querySelectorAll("figure").forEach(setUpFigure);
document.querySelectorAll(".table").forEach(setUpTable);
document.querySelectorAll(".gallery").forEach(setUpGallery);
document.querySelectorAll(".command").forEach(setUpCommand);
document.querySelector(".study-picker select")?.addEventListener("change", ({ target }) =>
  document.querySelectorAll("article").forEach((study, number) => (study.hidden = number !== target.selectedIndex)));
