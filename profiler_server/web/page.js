// The lab's page. Everything from the server goes in as text, never as markup.
import { bars, scatter } from "./plots.js";

const $ = (id) => document.getElementById(id);
const shown = new Map();
let openTable = null;

function element(name, properties, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  node.append(...children);
  return node;
}

async function call(path) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, { headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).detail), { status: response.status });
}

const json = async (path) => (await call(path)).json();
const state = (word, note) => element("span", { className: word }, note ? `${word}: ${note}` : word);
const percent = (value) => `${value.toFixed(1)}%`;

function settings(target) {
  if (!target) return "not recorded";
  const threads = `${target.threads} thread${target.threads > 1 ? "s" : ""}`;
  return `${target.runtime}, ${threads}, batch ${target.batch}, ${target.precision}`;
}

function fill(id, headings, rows, empty) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const next = rows.length
    ? element("table", {}, line("th", headings), ...rows.map((cells) => line("td", cells)))
    : element("p", { className: "empty" }, empty);
  // Replacing what has not changed would drop the reader's selection and focus.
  if (shown.get(id) !== next.outerHTML) $(id).replaceChildren(next);
  shown.set(id, next.outerHTML);
}

async function download(id, format) {
  try {
    const response = await call(`tables/${id}?format=${format}`);
    const name = response.headers.get("Content-Disposition").split('"')[1];
    const href = URL.createObjectURL(await response.blob());
    element("a", { href, download: `${id}-${name}` }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    $("priced").textContent = error.message;
  }
}

function verdict(error) {
  if (!error) return "This table has no measured error.";
  const others = [["a line through MACs", error.macs_fit_percent], ["blocks timed alone", error.lone_sum_percent],
    ["repeat noise", error.noise_percent]].filter(([, value]) => typeof value === "number");
  return `Mean error ${percent(error.mean_percent)} on ${error.nets} nets it was not fitted to. ` +
    `For comparison: ${others.map(([name, value]) => `${name} ${percent(value)}`).join(", ")}.` +
    (error.warnings ?? []).map((warning) => ` ${warning}`).join("");
}

async function show(summary) {
  const { id } = summary;
  const [table, slots] = await Promise.all([json(`tables/${id}`), json(`tables/${id}/slots`)]);
  openTable = id;
  $("detail").hidden = false;
  $("detail-title").textContent = `${summary.space} on ${summary.device ?? "no named device"} (${id})`;
  $("detail-error").textContent = verdict(summary.error);
  $("scatter").parentElement.hidden = !table.test.length;
  $("scatter").replaceChildren(table.test.length ? scatter(table.test) : "");
  $("bars-title").textContent = `Blocks at ${summary.resolutions.at(-1)} px, in ms: mean, cheapest and dearest choice.`;
  // A kernel table has no blocks, and no space whose archs could be typed in.
  $("bars").parentElement.hidden = $("price").hidden = !slots.length;
  $("bars").replaceChildren(slots.length ? bars(slots) : "");
  $("arch").value = table.test[0]?.arch ?? "";
  $("priced").textContent = "";
  $("exports").replaceChildren("Export as", ...summary.formats.map((format) =>
    element("button", { onclick: () => download(id, format) }, format)));
}

async function refresh() {
  try {
    const [devices, jobs, tables] = await Promise.all(["devices", "jobs?limit=10", "tables"].map(json));
    $("trouble").textContent = "";
    $("sign-in").hidden = true;
    document.querySelector("main").hidden = false;
    const chosen = tables.find((table) => `#${table.id}` === location.hash) ?? tables.find((table) => table.id === openTable) ?? tables[0];
    fill("devices", ["Name", "State", "Hardware", "Runs", "Visits queued"],
      devices.map((d) => [d.name, state(d.state, d.waiting_for), d.target.hardware, settings(d.target), d.open_visits]),
      `No device yet. On one, run: latlab agent --server ${location.origin} --name NAME`);
    fill("jobs", ["Job", "Kind", "Device", "Space", "Visits", "Status"],
      jobs.map((j) => [j.id, j.kind, j.device, j.space, `${j.done} of ${j.total}`, state(j.status, (j.error ?? j.waiting_for)?.slice(0, 200))]),
      "No job yet.");
    fill("tables", ["Table", "Space", "Device", "Target", "Mean error", "Made"],
      tables.map((t) => [
        element("a", { href: `#${t.id}`, ariaCurrent: t === chosen ? "true" : null }, t.id),
        t.space, t.device ?? "", settings(t.target),
        t.error ? element("span", {}, `${percent(t.error.mean_percent)} `, state(t.error.verdict)) : "not measured",
        new Date(t.created).toLocaleString(),
      ]),
      `No table yet. Run: latlab build ofa-mbv3-w1.2 -o table.json --server ${location.origin} --device NAME`);
    if (chosen && chosen.id !== openTable) await show(chosen);
  } catch (error) {
    const refused = [401, 403].includes(error.status);
    $("sign-in").hidden = !refused;
    if (refused) document.querySelector("main").hidden = true;
    const silent = refused && !sessionStorage.getItem("token");
    $("trouble").textContent = silent ? "" : error.status === 401 ? "That token is not valid." : error.message;
  }
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  refresh();
};

$("price").onsubmit = async (event) => {
  event.preventDefault();
  try {
    const found = await json(`latency?${new URLSearchParams({ table: openTable, arch: $("arch").value })}`);
    const interval = found.low_ms ? ` (95%: ${found.low_ms.toFixed(2)} to ${found.high_ms.toFixed(2)})` : "";
    $("priced").textContent = `${found.latency_ms.toFixed(2)} ms${interval}`;
  } catch (error) {
    $("priced").textContent = error.message;
  }
};

addEventListener("hashchange", refresh);
(async function poll() {
  if (!document.hidden || !shown.size) await refresh();
  setTimeout(poll, 3000);
})();
