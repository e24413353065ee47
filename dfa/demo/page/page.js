const byId = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
const pad = byId("pad");
const pen = pad.getContext("2d");
const model = await (await fetch("model")).json();
const SHOWN = 10;

let strokes = []; // each a list of [t, x, y]
let pointer = null;
let began = 0;
let asking = false;
let changed = false;
const recorded = [];
let downloaded = 0;

function show(probabilities) {
  const ranked = model.labels.map((label, i) => ({ label, p: probabilities?.[i] ?? 0 })).sort((a, b) => b.p - a.p);
  byId("answer").textContent = probabilities ? ranked[0].label : "";
  byId("classes").replaceChildren(
    ...ranked.slice(0, probabilities ? SHOWN : 2 * SHOWN).map(({ label, p }) => {
      const row = element("li");
      row.append(
        element("span", { textContent: label }),
        element("progress", { value: p }),
        element("span", { textContent: probabilities ? `${(100 * p).toFixed(1)}%` : "" }),
      );
      return row;
    }),
  );
}

// One request is out at a time, and the last one is always for the finished drawing.
async function ask() {
  changed = true;
  if (asking) return;
  asking = true;
  byId("answer").ariaBusy = "true";
  while (changed && strokes.length) {
    changed = false;
    try {
      const response = await fetch("predict", { method: "POST", body: JSON.stringify(strokes) });
      if (!response.ok) throw new Error(response.statusText);
      const probabilities = await response.json();
      if (strokes.length) show(probabilities);
    } catch (error) {
      byId("answer").textContent = `No answer: ${error.message}`;
    }
  }
  asking = false;
  byId("answer").ariaBusy = "false";
}

function clear() {
  strokes = [];
  pointer = null;
  pen.clearRect(0, 0, pad.width, pad.height);
  byId("record").disabled = true;
  show(null);
}

function extend(event) {
  const stroke = strokes.at(-1);
  const scale = pad.width / pad.clientWidth;
  const point = [event.timeStamp - began, event.offsetX * scale, event.offsetY * scale].map(Math.round);
  pen.beginPath();
  pen.moveTo(...(stroke.at(-1) ?? point).slice(1));
  pen.lineTo(point[1] + 0.01, point[2]);
  pen.stroke();
  stroke.push(point);
  ask();
}

pad.onpointerdown = (event) => {
  if (pointer !== null || event.button) return;
  if (model.kind === "gesture") clear(); // a gesture is one stroke; a digit may have several
  if (!strokes.length) began = event.timeStamp;
  pointer = event.pointerId;
  pad.setPointerCapture(pointer);
  strokes.push([]);
  byId("record").disabled = false;
  extend(event);
};
pad.onpointermove = (event) => event.pointerId === pointer && extend(event);
pad.onpointerup = pad.onpointercancel = (event) => {
  if (event.pointerId === pointer) pointer = null;
};
byId("clear").onclick = clear;

byId("recorder").onsubmit = (event) => {
  event.preventDefault();
  const label = byId("label").value.trim();
  if (!label || !strokes.length) return;
  recorded.push({ label, points: strokes.flat() });
  Object.assign(byId("download"), { disabled: false, textContent: `Download ${recorded.length}` });
  clear();
};

// A leading apostrophe keeps a spreadsheet from running a label as a formula.
const cell = (text) => `"${(/^[=+\-@]/.test(text) && !/^[+-]?[\d.]*$/.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;

byId("download").onclick = () => {
  const sitting = Date.now().toString(36); // keeps strokes apart when files are joined
  const rows = recorded.flatMap(({ label, points }, i) => points.map((point) => [`s${sitting}-${i}`, cell(label), ...point]));
  const file = new Blob([["stroke,label,t,x,y", ...rows].join("\n"), "\n"], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "strokes.csv" }).click();
  downloaded = recorded.length;
};
window.onbeforeunload = (event) => {
  if (downloaded < recorded.length) event.preventDefault();
};

Object.assign(pen, { lineWidth: model.kind === "digit" ? 44 : 8, lineCap: "round", strokeStyle: "#0072b2" });
byId("title").textContent = model.kind === "digit" ? "Draw a digit" : "Draw a gesture, in one stroke";
byId("network").textContent = `The ${model.network} network answers as you draw.`;
byId("labels").append(...model.labels.slice(0, 1000).map((value) => element("option", { value })));
clear();
