import { explain } from "./client.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { badge, empty, few, fold, name, section, table } from "./parts.js";
import { matches, state } from "./state.js";

const shownDecisions = 8;
const shownCandidates = 20;

export function decisions() {
  const { models, routing } = state.overview;
  // The scheduler shows routing, which names requests, only to admins.
  const [about, done] = routing ? ["Placement, and a sample of routing", "requests are routed and replicas are placed"] : ["Placement", "replicas are placed"];
  // One that is being read stays, even after the scheduler has let it go.
  const unfolded = [...state.open.values()].filter((value) => value.kind).map((d) => ({ ...d, lasting: false }));
  const all = [...new Map([...unfolded, ...models.flatMap(placements), ...(routing ?? []).map(routed)].map((d) => [d.key, d])).values()];
  const shown = all.filter((d) => matches(d.model, d.text)).sort((a, b) => b.time - a.time);
  let content = h("div.panel.decisions", few("decisions", shown, shownDecisions, entry));
  if (shown.length === 0) content = empty(all.length > 0 ? "No decision matches the filter." : `No decisions yet. They appear as ${done}.`);
  return section("decisions", "Decisions", about, content);
}

function entry(d) {
  const line = h("span.decision",
    h("time.muted", { title: new Date(d.time).toLocaleString() }, d.lasting ? "now" : `${format.span(state.now - d.time)} ago`),
    h("span.kind", d.kind), h("b", name(d.model)), h("span", { class: d.level }, format.short(d.text)));
  return d.body ? fold(d.key, line, d.body, { value: d, onOpen: d.onOpen }) : h("div.plain", { key: d.key }, line);
}

// Candidates are kept for each replica's latest start, and for a search that found no place.
function placements(model) {
  const template = model.templates?.[0];
  if (!template) return [];
  const events = template.events ?? [];
  const about = { kind: "Placement", model: model.name, onOpen: () => explain(model.name) };
  const all = events.map((event) => {
    const isLatestStart = (r) => events.findLast((e) => e.text.startsWith(`start ${r.job_id}: `)) === event;
    const replica = template.replicas?.find(isLatestStart);
    return { ...about, key: `event ${model.name} ${event.time} ${event.text}`, time: Date.parse(event.time), text: event.text, body: replica && (() => places(model.name, replica.job_id)) };
  });
  if (template.unplaced) {
    all.push({ ...about, key: `unplaced ${model.name}`, time: state.now, lasting: true, level: "warn", text: `no place for a replica that needs ${template.needs}`, body: () => places(model.name, undefined) });
  }
  return all;
}

function places(model, jobID) {
  const explanation = state.explanations.get(model);
  if (!explanation) return h("p.muted", "Asking Nomad…");
  if (explanation.error) return h("p.bad", explanation.error.message);
  const d = explanation.decisions.find((d) => d.job_id === jobID);
  if (!d) return h("p.muted", explanation.refusal ? `Nomad refused: ${explanation.refusal}` : "Its candidates are no longer kept.");
  return candidates(d.pipeline, (d.candidates ?? []).map((c) => ({ ...c, id: [c.node, ...(c.cards ?? [])].join(" ") })), d.notes ?? [], d.omitted ?? 0);
}

function routed(d) {
  const all = d.candidates
    .map((c, i) => ({ ...c, chosen: c.id === d.chosen, parts: parts(d, i) }))
    .sort((a, b) => b.chosen - a.chosen || !!a.removed_by - !!b.removed_by || b.score - a.score);
  const removed = all.filter((c) => c.removed_by);
  let text = `no replica: ${d.error || removed[0]?.reason || "none has room"}`;
  if (d.chosen) text = `to replica ${d.chosen}, ${standing(all.filter((c) => !c.removed_by))}`;
  if (d.chosen && removed.length > 0) text += `; ${removed.length} removed by ${removed[0].removed_by}`;
  const notes = [`The request is ${d.request}.`, ...d.steps.filter((s) => s.error).map((s) => `Step ${s.name} failed: ${s.error}`)];
  return { kind: "Routing", key: `routing ${d.model} ${d.time}`, model: d.model, time: Date.parse(d.time), level: !d.chosen && "warn", text, body: () => candidates(d.pipeline, all, notes, 0) };
}

// standing takes the chosen candidate first.
function standing([chosen, ...others]) {
  const equal = others.filter((c) => c.score === chosen.score).length;
  if (others.length === 0) return "the only candidate";
  if (others.some((c) => c.score > chosen.score)) return "since a better one had no room, or lacked the request's data";
  return equal > 0 ? `one of ${equal + 1} with the best score` : `with the best score of ${others.length + 1}`;
}

// parts is what each weigher added to a candidate's score, in the form that placement keeps.
function parts(d, i) {
  return d.steps.filter((s) => s.role === "weigher" && (s.activations || s.statistics)).map((s) => ({
    step: s.name,
    score: (s.multiplier ?? 0) * Math.tanh(s.activations?.[i] ?? 0),
    statistics: s.statistics?.filter((stat) => stat.values[i] != null).map((stat) => `${stat.name} ${format.number(stat.values[i])} ${stat.unit}`),
  }));
}

function candidates(pipeline, all, notes, omitted) {
  const part = (p) => h("span.part", name(p.step), ` ${format.score(p.score)}`, p.statistics?.length > 0 && h("small", ` (${p.statistics.join(", ")})`));
  const cells = (c) => c.removed_by
    ? [name(format.short(c.id)), badge("idle", "removed"), "–", `${c.removed_by}: ${format.short(c.reason ?? "")}`]
    : [name(format.short(c.id)), c.chosen ? badge("good", "chosen") : "passed over", format.score(c.score), [(c.parts ?? []).map(part), c.holds_files && "holds the model's files"]];
  const more = omitted + Math.max(0, all.length - shownCandidates);
  return [
    all.length > 0 && table(["Candidate", "Result", "Score", "Why"], all.slice(0, shownCandidates).map(cells)),
    h("p.muted", "By the pipeline ", name(pipeline), ". ", more > 0 && `${more} more fared no better. `, notes.join(" ")),
  ];
}
