// Positions a new node on the canvas without moving the existing nodes. Lengths are in canvas pixels.

const NODE_MARGIN = 30;
const SEARCH_STEP = 40;
// Reserved for the result panel, and for the Vue renderer's taller nodes.
const RESERVED_HEIGHT = 90;
const MIN_NODE_WIDTH = 290;

function getPaddedBounds(node) {
  const [x, y] = node.pos;
  const height = node.flags?.collapsed ? 0 : node.size[1];
  return {
    left: x - NODE_MARGIN,
    top: y - LiteGraph.NODE_TITLE_HEIGHT - NODE_MARGIN,
    right: x + node.size[0] + NODE_MARGIN,
    bottom: y + height + NODE_MARGIN,
  };
}

// Returns the position closest to the left side of `node`, by Manhattan distance, where a node overlaps no other.
function findFreePosition(node, width, height) {
  const { nodes, inputNode, outputNode } = node.graph;
  const occupiedBounds = [...nodes, inputNode, outputNode].filter(Boolean).map(getPaddedBounds);
  const isFree = ([x, y]) =>
    occupiedBounds.every(
      ({ left, top, right, bottom }) =>
        x >= right || x + width <= left || y - LiteGraph.NODE_TITLE_HEIGHT >= bottom || y + height <= top,
    );
  const preferredX = node.pos[0] - width - NODE_MARGIN;
  const preferredY = node.pos[1];
  for (let distance = 0; ; distance += SEARCH_STEP) {
    for (let offsetX = 0; offsetX <= distance; offsetX += SEARCH_STEP) {
      const offsetY = distance - offsetX;
      const candidates = [
        [preferredX - offsetX, preferredY - offsetY],
        [preferredX - offsetX, preferredY + offsetY],
        [preferredX + offsetX, preferredY - offsetY],
        [preferredX + offsetX, preferredY + offsetY],
      ];
      const position = candidates.find(isFree);
      if (position) return position;
    }
  }
}

// Adds a green node of `nodeType` to the graph of `anchorNode`, next to that node, and returns it.
export function addNodeNear(nodeType, anchorNode) {
  const node = LiteGraph.createNode(nodeType);
  const width = Math.max(node.size[0], MIN_NODE_WIDTH);
  node.pos = findFreePosition(anchorNode, width, node.size[1] + RESERVED_HEIGHT);
  node.setColorOption(LGraphCanvas.node_colors.green);
  node.setSize([width, node.size[1]]);
  anchorNode.graph.add(node);
  return node;
}
