// Builds an example on the canvas in columns, and returns the node id for each NodeSpec name.
({ note, columns }) => {
  const GAP = 50;
  const TITLE_HEIGHT = 30;
  // Space below a node for the Vue renderer's taller nodes, and for the results that appear after a run.
  const BOTTOM_MARGINS = { SafeguardCASGSampler: 330, SafeguardTextLoraTrain: 300, SafeguardAudit: 400 };
  const GUARD_BOTTOM_MARGIN = 90;
  const FIXED_SIZES = { SaveImage: [400, 300], PreviewAny: [400, 400], LoadImage: [380, 380], LoadVideo: [380, 380] };
  const MIN_WIDTHS = { SafeguardCASGSampler: 480, SafeguardAudit: 480 };
  const NOTE_WIDTH = 380;
  const MIN_COLUMN_WIDTH = 300;
  const graph = app.rootGraph;
  const nodesByName = {};

  const isGuard = (node) => node.type.startsWith("Safeguard") && node.type !== "SafeguardDemoModel";
  const getMinWidth = (node) => MIN_WIDTHS[node.type] ?? FIXED_SIZES[node.type]?.[0] ?? 0;
  const getBottomMargin = (node) => BOTTOM_MARGINS[node.type] ?? (isGuard(node) ? GUARD_BOTTOM_MARGIN : 0);

  function getHeight(node) {
    const textAreaCount = node.widgets?.filter((widget) => widget.type === "customtext").length ?? 0;
    return FIXED_SIZES[node.type]?.[1] ?? node.computeSize()[1] + 30 * textAreaCount;
  }

  function addNote() {
    const node = LiteGraph.createNode("MarkdownNote", "Read me");
    node.widgets[0].value = note;
    graph.add(node);
    node.pos = [0, 0];
    const visibleLength = note.replace(/\(http.*?\)/g, "").length;
    node.setSize([NOTE_WIDTH, Math.max(200, 90 + 0.46 * visibleLength)]);
    return node;
  }

  function configureNode(node, spec) {
    if (spec.models.length) node.properties.models = spec.models;
    for (const [inputName, value] of Object.entries(spec.inputs)) {
      if (!Array.isArray(value)) node.widgets.find((widget) => widget.name === inputName).value = value;
    }
    if (isGuard(node)) node.setColorOption(LGraphCanvas.node_colors.green);
  }

  function connectInputs(spec) {
    for (const [inputName, value] of Object.entries(spec.inputs)) {
      if (!Array.isArray(value)) continue;
      const [sourceName, outputIndex] = value;
      if (!nodesByName[sourceName].connect(outputIndex, nodesByName[spec.name], inputName)) {
        throw new Error(`Cannot link output ${outputIndex} of ${sourceName} to input ${inputName} of ${spec.name}.`);
      }
    }
  }

  const noteNode = addNote();
  let left = 0;
  columns.forEach((specs, columnIndex) => {
    const isNoteColumn = columnIndex === 0;
    const nodes = specs.map((spec) => LiteGraph.createNode(spec.type, spec.title || undefined));
    const width = Math.max(isNoteColumn ? NOTE_WIDTH : MIN_COLUMN_WIDTH, ...nodes.map(getMinWidth));
    let top = isNoteColumn ? noteNode.size[1] + GAP + TITLE_HEIGHT : 0;
    nodes.forEach((node, rowIndex) => {
      nodesByName[specs[rowIndex].name] = node;
      graph.add(node);
      configureNode(node, specs[rowIndex]);
      node.pos = [left, top];
      node.setSize([width, getHeight(node)]);
      top += node.size[1] + GAP + TITLE_HEIGHT + getBottomMargin(node);
    });
    left += width + GAP;
  });
  columns.flat().forEach(connectInputs);
  return Object.fromEntries(Object.entries(nodesByName).map(([name, node]) => [name, String(node.id)]));
};
