// Shows what /status says: the speed, where the experts are, and the plan.

import { byId, count, element, rate, setText } from "./dom.js";
import { showMap } from "./map.js";

let shownPlan = "";

export function showEngine({ model, plan, active, queued, last, experts }) {
  setText(byId("model"), model.name);
  document.title = `${model.name} · strata`;
  showSpeed(active, queued, last);
  showPlan(plan);
  byId("experts").hidden = !experts;
  if (experts) showMap(experts);
}

function showState(state, text) {
  byId("state").className = state;
  setText(byId("state"), text);
}

export function showAbsence(text) {
  showState("absent", text);
  setText(byId("speed"), "–");
  setText(byId("phase"), "");
  byId("progress").hidden = true;
}

function several(number, noun) {
  return `${number > 1 ? count(number) : "one"} ${noun}${number > 1 ? "s" : ""}`;
}

function sumOf(requests, key) {
  return requests.reduce((sum, request) => sum + request[key], 0);
}

// The speed is that of all answers together, or of the prompts if nothing is being decoded.
function showSpeed(active, queued, last) {
  const [reading, decoding] = ["reading", "decoding"].map((phase) => active.filter((each) => each.phase === phase));
  const timed = decoding.length ? decoding : reading;
  const speed = active.length ? sumOf(timed, "tokens_per_second") : last?.tokens_per_second;
  const phases = [
    decoding.length && (active.length > 1 ? `decoding ${several(decoding.length, "answer")}` : "decoding"),
    reading.length && (active.length > 1 ? `reading ${several(reading.length, "prompt")}` : "reading a prompt"),
  ];
  const phase = phases.filter(Boolean).join(" and ") || (last ? "in the last answer" : "before the first answer");
  const [value, max] = [sumOf(reading, "position"), sumOf(reading, "total")];
  setText(byId("speed"), speed ? rate(speed) : "–");
  setText(byId("phase"), phase + (queued ? `, with ${count(queued)} queued` : ""));
  Object.assign(byId("progress"), { hidden: !max }, max && { max, value });
  if (decoding.length) showState("busy", speed ? `${rate(speed)} tokens/s` : "Decoding");
  else if (max) showState("busy", `Reading ${Math.floor((100 * value) / max)}%`);
  else showState("idle", queued ? "Queued" : "Idle");
  if (!last) return setText(byId("last"), "");
  const computed = count(last.prompt_tokens - last.reused_tokens);
  const reused = count(last.reused_tokens);
  setText(byId("last"), `Last prompt: ${computed} tokens at ${rate(last.prompt_per_second)}/s, ${reused} reused.`);
}

function showPlan(plan) {
  if (shownPlan === (shownPlan = JSON.stringify(plan))) return;
  const rows = plan.flatMap(({ key, choice, reason }) => [
    element("dt", {}, [key]),
    element("dd", {}, [choice, element("small", {}, [reason])]),
  ]);
  byId("plan").replaceChildren(...rows);
}
