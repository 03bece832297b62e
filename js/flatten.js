// Converts the open workflow to one graph in API format. Unlike ComfyUI's export, it includes bypassed and muted nodes,
// so that a branch is protected when it is enabled later, and it runs no widget's serialization code.
//
// A `path` lists the subgraph instances that contain a node, the outermost first. A `location` is `{ path, node }`, and
// a `source` is `{ path, node, slot }`, where `slot` is an output index. A `port` is an input of a subgraph definition.

const MUTED_MODE = 2;
const BYPASSED_MODE = 4;

export const isDisabled = (node) => node.mode === MUTED_MODE || node.mode === BYPASSED_MODE;

const getExecutionId = ({ path, node }) => [...path, node].map(({ id }) => id).join(":");

// Returns the index of `port` in `instance.inputs`. Front ends reorder those inputs, and insert others.
export const findInstanceInputIndex = (instance, port) =>
  instance.inputs.findIndex((input) => input._subgraphSlot?.id === port.id);

export const getOriginPort = (subgraph, link) => subgraph.inputs[link.origin_slot];

// Returns the source of an input, in the node's graph or in an enclosing graph, or null if the input has no link.
export function findInputSource(path, node, inputIndex) {
  const link = node.graph.getLink(node.inputs[inputIndex]?.link);
  if (!link) return null;
  if (link.originIsIoNode) return findPortSource(path.slice(0, -1), path.at(-1), getOriginPort(node.graph, link));
  const originNode = node.graph.getNodeById(link.origin_id);
  return originNode && { path, node: originNode, slot: link.origin_slot };
}

export function findPortSource(path, instance, port) {
  return port ? findInputSource(path, instance, findInstanceInputIndex(instance, port)) : null;
}

function resolveSubgraphOutput({ path, node, slot }) {
  const outputType = node.outputs[slot]?.type;
  const passthroughIndex = node.inputs.findIndex((input) => input.link != null && input.type === outputType);
  if (node.mode === BYPASSED_MODE && passthroughIndex >= 0) return findInputSource(path, node, passthroughIndex);
  const resolved = node.resolveSubgraphOutputLink(slot);
  if (resolved?.link.originIsIoNode) return findPortSource(path, node, getOriginPort(node.subgraph, resolved.link));
  return resolved?.outputNode && { path: [...path, node], node: resolved.outputNode, slot: resolved.link.origin_slot };
}

// Returns the next source upstream of a virtual node, such as a subgraph instance or a reroute.
function resolveVirtualSource(source, pathsByNode) {
  const { path, node, slot } = source;
  if (node.isSubgraphNode()) return resolveSubgraphOutput(source);
  // Other packs implement this method on nodes that replace a link.
  const resolved = node.resolveVirtualOutput?.(slot);
  if (resolved) return pathsByNode.has(resolved.node) ? { path: pathsByNode.get(resolved.node), ...resolved } : null;
  const link = node.getInputLink(slot);
  return link && findInputSource(path, node.graph.getNodeById(link.target_id), link.target_slot);
}

// Returns the first source upstream that is not a virtual node. `maxHopCount` ends the search in a cycle of reroutes.
function skipVirtualNodes(source, pathsByNode, maxHopCount) {
  for (let hopCount = 0; source?.node?.isVirtualNode; hopCount++) {
    if (hopCount === maxHopCount) return null;
    source = resolveVirtualSource(source, pathsByNode);
  }
  return source;
}

function* iterateLocations(graph, path) {
  for (const node of graph.nodes) {
    yield { path, node };
    if (node.isSubgraphNode()) yield* iterateLocations(node.subgraph, [...path, node]);
  }
}

// Returns the graph in API format as `prompt`, and the location of each of its nodes as `locationsById`.
export function flattenGraph(rootGraph) {
  const locations = [...iterateLocations(rootGraph, [])];
  const pathsByNode = new Map(locations.map(({ path, node }) => [node, path]));
  const backendLocations = locations.filter(({ node }) => !node.isVirtualNode);
  const locationsById = new Map(backendLocations.map((location) => [getExecutionId(location), location]));
  const prompt = {};
  for (const [id, { path, node }] of locationsById) {
    const primitiveWidgets = (node.widgets ?? []).filter((widget) => typeof widget.value !== "object");
    const inputs = Object.fromEntries(primitiveWidgets.map((widget) => [widget.name, widget.value]));
    node.inputs.forEach((input, inputIndex) => {
      const source = skipVirtualNodes(findInputSource(path, node, inputIndex), pathsByNode, 2 * locations.length);
      if (source) inputs[input.name] = [getExecutionId(source), source.slot];
    });
    prompt[id] = { class_type: node.comfyClass ?? node.type, inputs, off: isDisabled(node) };
  }
  return { prompt, locationsById };
}
