// The report: its totals in the header, and its entries, with equal ones folded, in a panel.

function drawTotals() {
  const { collectives, kernels, fallbacks } = state.graph.report;
  const sent = collectives.length ? ` · ${bytes(sum(collectives.map((each) => each.bytes)))}` : "";
  fill(
    "totals",
    chip("collective", plural(collectives.length, "collective") + sent),
    chip("kernel", plural(kernels.length, "kernel")),
    chip(fallbacks.length ? "changed" : "plain", plural(fallbacks.length, "fallback")),
  );
}

/** The change of state that selects the first node that passes `test`, in the last pass that has one. */
async function latest(phase, test) {
  const { graph } = state;
  for (let step = graph.steps.length - 1; step >= 0; step--) {
    const node = graph.steps[step][phase] && (await loadView(graph, step, phase)).nodes.find(test);
    if (node) return { step, phase, selected: node.name, tab: "node" };
  }
}

function entryRow(kind, entries, { title, note, text, onclick }) {
  const [{ source }] = entries;
  const place = source && source !== "unknown" && placeLabel(source);
  return html(
    onclick ? "button" : "div",
    { class: `row ${kind}`, onclick },
    bold(entries.length > 1 && `${entries.length} × `, title),
    html("span", {}, note),
    html("small", { class: "wrapped" }, text, place),
  );
}

function folded(entries, fields) {
  return [...Map.groupBy(entries, (entry) => JSON.stringify(fields.map((field) => entry[field]))).values()];
}

function collectiveRows(collectives) {
  const groups = folded(collectives, ["kind", "phase", "axis", "bytes", "source"]);
  groups.sort((a, b) => b.length * b[0].bytes - a.length * a[0].bytes);
  const row = (entries) => {
    const [{ kind, phase, axis, cause, bytes: size }] = entries;
    const number = collectives.indexOf(entries[0]);
    const onclick = () => show(() => latest(phase, (node) => node.number === number));
    const note = `${phase} · ${axis} · ${bytes(size)}`;
    return entryRow("collective", entries, { title: kind, note, text: cause, onclick });
  };
  return paged(groups, row, 12);
}

function kernelRows(kernels) {
  return folded(kernels, ["name", "phase"]).map((entries) => {
    const [{ name, phase }] = entries;
    const onclick = () => show(() => latest(phase, (node) => node.isKernel && node.kernel === name));
    return entryRow("kernel", entries, { title: name, note: phase, onclick });
  });
}

function noteRows(notes) {
  const row = (entries) => entryRow("note", entries, { title: entries[0].name, text: entries[0].reason });
  return paged(folded(notes, ["name", "reason", "source"]), row, 12);
}

function reportPanel() {
  const { report, error } = state.graph;
  const part = (title, entries, rows) => section(title, entries.length ? rows(entries) : hint("None."));
  return [
    error && section("Error", html("pre", { class: "text" }, error)),
    report.fallbacks.length > 0 && part("Fallbacks", report.fallbacks, noteRows),
    report.moved_weights.length > 0 && part("Moved weights", report.moved_weights, noteRows),
    report.repeated_work.length > 0 && part("Repeated work", report.repeated_work, noteRows),
    part("Collectives, most bytes first", report.collectives, collectiveRows),
    part("Kernels", report.kernels, kernelRows),
    part("Declined", report.declined, noteRows),
    DOCUMENT.summary && section("Summary", html("pre", { class: "text" }, DOCUMENT.summary)),
  ];
}
