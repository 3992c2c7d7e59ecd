// The status page. It asks /strata/api/ for JSON every two seconds, and shows that with dom.js.

import { element, hasSelectionIn, show } from "./dom.js";

const POLL_MS = 2000;
const PATIENCE_MS = 10_000;
const LONG_PATIENCE_MS = 300_000; // To list or to compact a large directory.
const PAGE_ROWS = 20;
const CHART_DAYS = 30;
const LEAST_SHOWN_S = 0.05; // A request's shorter stages are left out.
const ENGINE_STATES = {
  ready: "The engine is ready",
  loading: "The engine is loading its model",
  down: "The engine does not answer",
  gone: "strata-tiers does not answer",
  refused: "The engine refuses this key",
};

const part = (id) => document.getElementById(id);
const div = (className, ...children) => element("div", { class: className }, ...children);
const span = (className, ...children) => element("span", { class: className }, ...children);

// Numbers and text.

const count = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (some, all) => `${((100 * some) / (all || 1)).toFixed(1)}%`;

function size(bytes) {
  const units = ["bytes", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${units[power]}`;
}

function duration(seconds) {
  if (seconds < 59.5) return `${Number(seconds.toFixed(seconds < 1 ? 2 : 1))}\u00a0s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${count(Math.floor(whole / 3600))} h ${Math.floor((whole % 3600) / 60)} min`;
}

const shortDay = (date) => date.toLocaleDateString("en", { month: "short", day: "numeric" });

// A time of day and not an age, so that the text stands still.
function when(unixSeconds) {
  const date = new Date(unixSeconds * 1000);
  const time = date.toLocaleTimeString("en-GB");
  return date.toDateString() === new Date().toDateString() ? time : `${shortDay(date)}, ${time.slice(0, 5)}`;
}

// A user's text. <bdi> keeps right-to-left text from reordering what is around it, and controls become visible.
function usersText(text) {
  const controls = /[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;
  return element("bdi", {}, text.replace(controls, (control) => (control === "\n" ? "↵" : "�")));
}

const titleOf = (title, otherwise) => div("title", title ? usersText(title) : span("faint", otherwise));

function bar(...shares) {
  return div("bar", ...shares.map(([className, width]) => element("i", { class: className, style: { width } })));
}

// The status.

function showEngine(state) {
  part("engine").className = state;
  show(part("engine"), ENGINE_STATES[state] + (state === "ready" ? "" : ". This page keeps trying."));
  document.querySelector("main").classList.toggle("stale", state === "gone" || state === "refused");
}

function showStatus(status) {
  showEngine(status.engine);
  if (!status.totals) return; // The engine cannot check our key now, so what is on the page stays.
  document.querySelector("main").hidden = false;
  const models = status.models.map(
    (model) => `${model.name}, ${counted(model.slots, "slot")}, kept as ${model.keeps_rows ? "rows" : "whole files"}`,
  );
  show(part("models"), [...models, status.directory].join(" · "));
  show(part("warnings"), ...status.warnings.map((text) => element("p", { class: "warning", "data-key": text }, text)));
  showSavings(status);
  showChart(status.days);
  const requests = [...status.running.map((each) => runningRow(each, status.now)), ...status.requests.map(requestRow)];
  showRequests(requests.length ? requests : [div("empty", "No request has come since this start.")]);
}

function showSavings({ totals, tiers, remote, sees_all_keys: seesAllKeys }) {
  const prompts = totals.reused_tokens + totals.read_tokens;
  show(part("whose"), seesAllKeys ? "since this directory was made" : "of your key, in this directory");
  show(part("saved"), duration(totals.saved_s));
  show(part("hit-rate"), prompts ? percent(totals.reused_tokens, prompts) : "none yet");
  show(part("request-count"), count(totals.requests));
  const rows = tiers.map(({ name, used_bytes: used, capacity_bytes: capacity }) =>
    div("tier", span("", name), bar(["reused", percent(used, capacity)]), span("faint", `${size(used)} of ${size(capacity)}`)),
  );
  show(part("tiers"), ...rows);
  show(part("remote"), remote);
}

function showChart(days) {
  // The server's today can be the browser's tomorrow. Swedish writes a date as 2026-12-31.
  const last = [new Date().toLocaleDateString("sv"), ...days.map((each) => each.day)].sort().at(-1);
  const byDay = new Map(days.map((each) => [each.day, each]));
  const columns = Array.from({ length: CHART_DAYS }, (_, index) => {
    const date = new Date(`${last}T12:00`);
    date.setDate(date.getDate() - (CHART_DAYS - 1 - index));
    return { date, reused_tokens: 0, read_tokens: 0, saved_s: 0, ...byDay.get(date.toLocaleDateString("sv")) };
  });
  const most = Math.max(...columns.map((day) => day.reused_tokens + day.read_tokens));
  const drawn = columns.map(({ date, reused_tokens: reused, read_tokens: read, saved_s: saved }) => {
    const title = `${shortDay(date)}: ${count(reused)} reused, ${count(read)} read, ${duration(saved)} saved`;
    return element(
      "div",
      { title, role: "img", "aria-label": title },
      element("i", { class: "read", style: { height: percent(read, most) } }),
      element("i", { class: "reused", style: { height: percent(reused, most) } }),
    );
  });
  show(part("chart"), ...drawn);
  show(part("chart-note"), most ? `The busiest day had ${count(most)}.` : `None in the last ${CHART_DAYS} days.`);
  show(part("chart-axis"), span("", shortDay(columns[0].date)), span("", shortDay(columns.at(-1).date)));
}

// Requests.

// New rows come at the top. Where someone is reading further down, their rows stay where they are.
function showRequests(rows) {
  const list = part("requests");
  const isBeingRead = list.scrollTop > 0 || hasSelectionIn(list);
  const anchor = isBeingRead && [...list.children].find((row) => row.offsetTop + row.offsetHeight > list.scrollTop);
  const offset = anchor && anchor.offsetTop - list.scrollTop;
  show(list, ...rows);
  if (anchor?.isConnected) list.scrollTop = anchor.offsetTop - offset;
}

function runningRow(request, now) {
  const tokens = request.prompt_tokens === null ? "" : ` · ${counted(request.prompt_tokens, "token")}`;
  return element(
    "article",
    { class: "request running", "data-key": request.number },
    div("time faint", when(request.at)),
    titleOf(request.title, request.api),
    div("took", duration(Math.max(0, now - request.at))),
    div("details", span("stage", `Now ${request.stage}`), tokens),
  );
}

function requestRow(request) {
  const { prompt_tokens: prompt, reused_tokens: reused, source, change, advice } = request;
  const from = source && ` from ${source === "slot" ? "the slot" : source}`;
  const stages = request.stages.filter((each) => each.seconds >= LEAST_SHOWN_S).sort((a, b) => b.seconds - a.seconds);
  const details = div(
    "details",
    prompt !== null &&
      div(
        "tokens",
        bar(["reused", percent(reused, prompt)], ["read", percent(prompt - reused, prompt)]),
        span("", `${count(reused)} reused${from}, ${count(prompt - reused)} read`),
      ),
    div("faint", stages.map((each) => `${duration(each.seconds)} ${each.stage}`).join(" · ")),
    ...request.notes.map((note) => div("note", usersText(note))),
    change && changedText(change),
    advice && div("advice", advice),
  );
  return element(
    "article",
    { class: "request", "data-key": request.number },
    div("time faint", when(request.at)),
    titleOf(request.title, request.api),
    div("took", duration(request.seconds)),
    details,
  );
}

function changedText({ token, before, old, new: fresh }) {
  // Where the two soon agree again, as after a date, only what lies before that is marked.
  const [oldLetters, newLetters] = [[...old], [...fresh]];
  let alike = 0;
  while (alike < oldLetters.length - 1 && oldLetters.at(-1 - alike) === newLetters.at(-1 - alike)) alike++;
  const line = (label, tag, letters) => {
    const [changed, after] = [letters.slice(0, letters.length - alike), letters.slice(letters.length - alike)];
    const marked = element(tag, {}, usersText(changed.join("")));
    return [span("faint", label), element("code", {}, "…", usersText(before), marked, usersText(after.join("")), "…")];
  };
  const lines = div("lines", ...line("Old", "del", oldLetters), ...line("New", "ins", newLetters));
  return div("change", `It parts from an earlier prompt at token ${count(token)}:`, lines);
}

// Conversations.

let offset = 0;
let latestSearch = 0; // Only the answer to the latest search is shown.
let busyId = null; // The conversation that is being pinned or removed.

function conversationRow(row) {
  const facts = [counted(row.tokens, "token"), size(row.bytes), `used ${when(row.used_at)}`, row.model];
  if (row.threads) facts.push(counted(row.threads, "other thread"));
  const checkpoints = row.checkpoints.length ? `Checkpoints at ${row.checkpoints.map(count).join(" · ")}` : "No checkpoints";
  const sharing = row.shared_tokens
    ? [`Shares its first ${counted(row.shared_tokens, "token")} with “`, usersText(row.shared_with), "”"]
    : ["Shares nothing"];
  const button = (action, label) => element("button", { "data-action": action, disabled: busyId !== null }, label);
  return element(
    "article",
    { class: row.id === busyId ? "conversation stale" : "conversation", "data-key": row.id },
    div("heading", titleOf(row.title, "No title"), row.pinned && span("badge", "Pinned")),
    div("actions", row.pinned ? button("unpin", "Unpin") : button("pin", "Pin"), button("remove", "Remove")),
    div("details faint", div("", element("code", {}, row.id), ` · ${facts.join(" · ")}`), div("", `${checkpoints}. `, ...sharing, ".")),
  );
}

async function loadConversations() {
  const search = ++latestSearch;
  const query = new URLSearchParams({ q: part("search").value, sort: part("sort").value, offset, limit: PAGE_ROWS });
  const response = await ask(`conversations?${query}`, LONG_PATIENCE_MS);
  const found = response?.ok && (await response.json());
  if (!found || search !== latestSearch) return;
  if (offset && offset >= found.total) return turnPage(-1); // The last page's rows have gone.
  const nothing = found.stored ? "No title has that text." : "None yet. A conversation is saved once the engine is idle.";
  const rows = found.conversations.map(conversationRow);
  show(part("conversations"), found.fault && div("warning", found.fault), ...(rows.length ? rows : [div("empty", nothing)]));
  show(part("stored"), `${count(found.stored)} on disk`);
  show(part("range"), found.total > 0 && `${count(offset + 1)}–${count(offset + rows.length)} of ${count(found.total)}`);
  part("previous").disabled = offset === 0;
  part("next").disabled = offset + PAGE_ROWS >= found.total;
}

function turnPage(pages) {
  offset = Math.max(0, offset + pages * PAGE_ROWS);
  return loadConversations();
}

function searchAnew() {
  offset = 0;
  loadConversations();
}

async function act({ target }) {
  const action = target.dataset.action;
  if (!action) return;
  const row = target.closest("article");
  const question = `Remove “${row.querySelector(".title").textContent}” from the cache? Going on with it will read it again.`;
  if (action === "remove" && !confirm(question)) return;
  busyId = row.dataset.key;
  loadConversations();
  const post = { method: "POST", headers: { "X-Strata-Action": "1" } };
  const response = await ask(`conversations/${busyId}/${action}`, LONG_PATIENCE_MS, post);
  const fault = response?.ok ? "" : ((await response?.json().catch(() => null))?.error.message ?? "there was no answer");
  show(part("notice"), fault && div("warning", `Could not ${action} it: ${fault}`));
  busyId = null;
  loadConversations();
}

// Asking.

// Gives null if nothing answers. The origin is spelt out, because `fetch` refuses an address that has a password.
function ask(path, patienceMs, options = {}) {
  const signal = AbortSignal.timeout(patienceMs);
  return fetch(`${location.origin}/strata/api/${path}`, { signal, ...options }).catch(() => null);
}

let isLoadingConversations = false;

// The first list of a large directory takes seconds, so the status does not wait for it.
function refreshConversations() {
  // A conversation that grows changes its id and its place, which would take a selection away.
  if (isLoadingConversations || hasSelectionIn(part("conversations"))) return;
  isLoadingConversations = true;
  loadConversations().finally(() => (isLoadingConversations = false));
}

async function poll() {
  try {
    if (document.hidden) return;
    const response = await ask("status", PATIENCE_MS);
    if (response?.ok) {
      showStatus(await response.json());
      refreshConversations();
    } else {
      showEngine(response?.status === 401 ? "refused" : "gone");
    }
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

part("search").addEventListener("input", searchAnew);
part("sort").addEventListener("change", searchAnew);
part("previous").addEventListener("click", () => turnPage(-1));
part("next").addEventListener("click", () => turnPage(1));
part("conversations").addEventListener("click", act);
show(part("conversations"), div("empty", "Reading the directory…"));
showStatus(JSON.parse(part("first-status").textContent));
refreshConversations();
setTimeout(poll, POLL_MS);
