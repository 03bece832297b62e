// Creates links, also across subgraph boundaries. flatten.js defines the terms path, source and port.
import { findInstanceInputIndex, findPortSource, getOriginPort } from "./flatten.js";

const isSameOutput = (source, otherSource) => source?.node === otherSource.node && source.slot === otherSource.slot;

function createUniqueName(slots, baseName) {
  let name = baseName;
  for (let suffix = 1; slots.some((slot) => slot.name === name); suffix++) {
    name = `${baseName}_${suffix}`;
  }
  return name;
}

// In some saved workflows `lastLinkId` is below an existing id, so a new link would overwrite an existing link.
export function skipUsedLinkIds(rootGraph) {
  for (const graph of [rootGraph, ...rootGraph.subgraphs.values()]) {
    for (const id of graph.links.keys()) {
      rootGraph.state.lastLinkId = Math.max(rootGraph.state.lastLinkId, id);
    }
  }
}

// Returns `source` as an output of the subgraph instance that contains it. Adds that output if it does not exist.
function exportSource({ path, node, slot }) {
  const instance = path.at(-1);
  const { subgraph } = instance;
  const isFromSource = (link) => String(link.origin_id) === String(node.id) && link.origin_slot === slot;
  let outputIndex = subgraph.outputs.findIndex((output) => output.getLinks().some(isFromSource));
  if (outputIndex < 0) {
    const output = node.outputs[slot];
    outputIndex = subgraph.outputs.length;
    subgraph.addOutput(createUniqueName(subgraph.outputs, output.type), output.type).connect(output, node);
  }
  return { path: path.slice(0, -1), node: instance, slot: outputIndex };
}

// Links `source` to an input of `node` at `path`. Adds subgraph inputs and outputs where the link crosses a boundary.
export function connectAcrossSubgraphs(source, path, node, inputIndex) {
  const input = node.inputs[inputIndex];
  const parentPath = path.slice(0, -1);
  const instance = path.at(-1);
  const connectInstanceInput = (port) =>
    connectAcrossSubgraphs(source, parentPath, instance, findInstanceInputIndex(instance, port));

  if (input.link != null) {
    // The input was linked for another instance of this subgraph, so only the link to this instance can be missing.
    const link = node.graph.getLink(input.link);
    if (link.originIsIoNode) connectInstanceInput(getOriginPort(node.graph, link));
  } else if (path.every((ancestor, depth) => source.path[depth] === ancestor)) {
    while (source.path.length > path.length) source = exportSource(source);
    source.node.connect(source.slot, node, inputIndex);
  } else {
    const { subgraph } = instance;
    const port =
      subgraph.inputs.find((candidate) => isSameOutput(findPortSource(parentPath, instance, candidate), source)) ??
      subgraph.addInput(createUniqueName(subgraph.inputs, input.name), input.type);
    port.connect(input, node);
    connectInstanceInput(port);
  }
}

// Links the first input of `guard` to the origin of an input of `node`, through the same reroutes.
export function copyInputLink(guard, node, inputIndex) {
  const { graph } = node;
  const link = graph.getLink(node.inputs[inputIndex].link);
  if (link.originIsIoNode) {
    getOriginPort(graph, link).connect(guard.inputs[0], guard, link.parentId);
  } else {
    graph.getNodeById(link.origin_id).connect(link.origin_slot, guard, 0, link.parentId);
  }
}
