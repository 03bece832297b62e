// The command "Protect this workflow". It applies the server's plan, which decides the type and position of each guard.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { findInputSource, flattenGraph, getOriginPort, isDisabled } from "./flatten.js";
import { addNodeNear } from "./layout.js";
import { connectAcrossSubgraphs, copyInputLink, skipUsedLinkIds } from "./links.js";

const COMMAND_ID = "Safeguard.Protect";
const COMMAND_LABEL = "Protect this workflow";
const COMMAND_ICON = "pi pi-shield";
const ENABLED_MODE = 0;
const SUCCESS_TOAST_MILLISECONDS = 6000;
const VUE_LAYOUT_FRAME_COUNT = 4;

const getNodeDefinition = (nodeType) => LiteGraph.registered_node_types[nodeType].nodeData;
const getGuardName = (nodeType) => getNodeDefinition(nodeType).display_name.replace(/^Safeguard /, "");
const isModelGuard = (nodeType) => getNodeDefinition(nodeType).output.includes("MODEL");

async function fetchPlan(prompt) {
  const response = await api.fetchApi("/safeguard/plan", { method: "POST", body: JSON.stringify(prompt) });
  if (response.status === 400) throw new Error((await response.json()).error);
  if (!response.ok) {
    throw new Error(`/safeguard/plan returned HTTP ${response.status}. Restart ComfyUI, and reload this page.`);
  }
  return response.json();
}

function countBy(items, getKey) {
  const counts = new Map();
  for (const item of items) {
    const key = getKey(item);
    counts.set(key, (counts.get(key) ?? 0) + 1);
  }
  return counts;
}

// `socket` is an input name or an output index.
function findSocketSource({ path, node }, socket) {
  if (typeof socket === "number") return { path, node, slot: socket };
  return findInputSource(path, node, node.findInputSlot(socket));
}

// Resolves the ids of one entry of `plan.add`. Must be called before any link is changed.
function resolveAddition({ guard: guardType, node: nodeId, input: inputName, clip }, locationsById) {
  const { path, node } = locationsById.get(nodeId);
  const clipSource = clip && findSocketSource(locationsById.get(clip[0]), clip[1]);
  // Equal for all instances of a subgraph.
  const inputKey = [guardType, node.graph.id, node.id, inputName].join();
  return { guardType, nodeId, path, node, inputName, inputKey, clipSource };
}

// Inputs with the same origin, reroute and CLIP source have the same key, and share one guard.
function getSharingKey({ guardType, node, clipSource }, inputIndex) {
  const link = node.graph.getLink(node.inputs[inputIndex].link);
  const originSlot = link.originIsIoNode ? getOriginPort(node.graph, link).id : link.origin_slot;
  const originKey = [node.graph.id, link.origin_id, originSlot, link.parentId];
  return [guardType, ...originKey, clipSource?.node.id, clipSource?.slot].join();
}

// Returns the new guard nodes, and a `{ node, why }` entry for each addition that failed.
function addGuards(additions, locationsById) {
  const failures = [];
  const guardsBySharingKey = new Map();
  const guardsByInputKey = new Map();
  const additionCounts = countBy(additions, ({ inputKey }) => inputKey);
  const instanceCounts = countBy(locationsById.values(), ({ node }) => node);
  if (additions.length) skipUsedLinkIds(app.rootGraph);
  for (const addition of additions) {
    const { guardType, nodeId, path, node, inputName, inputKey, clipSource } = addition;
    // A guard inside a subgraph applies to all its instances, and a model must not get the same guard twice.
    if (isModelGuard(guardType) && additionCounts.get(inputKey) < instanceCounts.get(node)) {
      const name = getGuardName(guardType);
      const why = `is in a subgraph whose copies differ. Put ${name} before this copy's model input.`;
      failures.push({ node: nodeId, why });
      continue;
    }
    let guard = guardsByInputKey.get(inputKey);
    if (!guard) {
      const inputIndex = node.findInputSlot(inputName);
      const sharingKey = getSharingKey(addition, inputIndex);
      guard = guardsBySharingKey.get(sharingKey);
      if (!guard) {
        guard = addNodeNear(guardType, node);
        copyInputLink(guard, node, inputIndex);
        guardsBySharingKey.set(sharingKey, guard);
      }
      if (!guard.connect(0, node, inputIndex)) {
        failures.push({ node: nodeId, why: `rejected the link from its guard to '${inputName}'. Link it manually.` });
      }
      guardsByInputKey.set(inputKey, guard);
    }
    if (clipSource) connectAcrossSubgraphs(clipSource, path, guard, guard.findInputSlot("clip"));
  }
  return { addedGuards: [...guardsBySharingKey.values()], failures };
}

// In the result, `left` lists the unprotected nodes in the format of `plan.left`.
function applyPlan(plan, locationsById) {
  const additions = plan.add.map((entry) => resolveAddition(entry, locationsById));
  const { addedGuards, failures } = addGuards(additions, locationsById);
  const existingGuards = new Set(plan.keep.map((id) => locationsById.get(id).node));
  const enabledGuards = [...existingGuards].filter(isDisabled);
  for (const guard of enabledGuards) guard.mode = ENABLED_MODE;
  return { addedGuards, enabledGuards, existingGuardCount: plan.keep.length, left: [...plan.left, ...failures] };
}

function formatGuardCounts(guards) {
  const counts = countBy(guards, (guard) => getGuardName(guard.type));
  const names = [...counts.keys()].sort();
  return new Intl.ListFormat("en-GB").format(names.map((name) => `${counts.get(name)} ${name}`));
}

function showResultToast({ addedGuards, enabledGuards, existingGuardCount, left: unprotectedEntries }, locationsById) {
  const lines = [];
  if (addedGuards.length) lines.push(`Added ${formatGuardCounts(addedGuards)}.`);
  if (addedGuards.some((guard) => !guard.graph.isRootGraph)) {
    lines.push("Open the subgraphs to see the guards inside them.");
  }
  if (enabledGuards.length) lines.push(`Re-enabled ${formatGuardCounts(enabledGuards)}.`);
  if (!lines.length && existingGuardCount) lines.push("The workflow already has its guards.");
  if (!lines.length && !unprotectedEntries.length) lines.push("The workflow has no linked sampler or image output.");
  for (const { node: nodeId, why: reason } of unprotectedEntries) {
    lines.push(`• ${locationsById.get(nodeId).node.title} (#${nodeId}) ${reason}`);
  }
  const isFullyProtected = !unprotectedEntries.length && addedGuards.length + existingGuardCount > 0;
  app.extensionManager.toast.add({
    severity: isFullyProtected ? "success" : "warn",
    summary: isFullyProtected ? "Workflow protected" : "Workflow not fully protected",
    detail: lines.join("\n"),
    life: isFullyProtected ? SUCCESS_TOAST_MILLISECONDS : undefined,
  });
}

// Applies the updates that the front end would otherwise make later, and record as a second undo step.
async function flushGraphUpdates() {
  for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()]) graph.updateExecutionOrder();
  app.canvas.setDirty(true, true);
  if (!LiteGraph.vueNodesMode) return;
  // The Vue renderer measures new nodes after it has drawn them.
  for (let frameIndex = 0; frameIndex < VUE_LAYOUT_FRAME_COUNT; frameIndex++) {
    await new Promise(requestAnimationFrame);
  }
}

export async function protect() {
  const { prompt: plannedPrompt } = flattenGraph(app.rootGraph);
  const plan = await fetchPlan(plannedPrompt);
  const { prompt, locationsById } = flattenGraph(app.rootGraph);
  // Retry if the graph changed during the request.
  if (JSON.stringify(prompt) !== JSON.stringify(plannedPrompt)) return protect();
  app.canvas.emitBeforeChange();
  try {
    const result = applyPlan(plan, locationsById);
    if (result.addedGuards.length) await flushGraphUpdates();
    showResultToast(result, locationsById);
    return result;
  } finally {
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
}

const executeCommand = () => app.extensionManager.command.execute(COMMAND_ID);

app.registerExtension({
  name: "safeguard.protect",
  commands: [{ id: COMMAND_ID, label: COMMAND_LABEL, icon: COMMAND_ICON, function: protect }],
  menuCommands: [{ path: ["Edit"], commands: [COMMAND_ID] }],
  actionBarButtons: [{ icon: COMMAND_ICON, label: "Protect", tooltip: COMMAND_LABEL, onClick: executeCommand }],
  getCanvasMenuItems: () => [null, { content: COMMAND_LABEL, callback: executeCommand }],
});
