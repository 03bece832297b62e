// Displays the `summary` of a node's UI output in a panel on that node.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NODE_CATEGORY = "safeguard";
// In pixels.
const LINE_HEIGHT = 18;
const VERTICAL_PADDING = 28;
const HORIZONTAL_PADDING = 30;
const CHART_MARGIN = 4;
const MEAN_CHARACTER_WIDTH = 6;
const MAX_PANEL_HEIGHT = 520;
const MIN_WIDTH_WITH_CHART = 480;
const RESERVED_PREVIEW_HEIGHT = 240;
// These colors have enough contrast on light and on dark nodes.
const TONE_COLORS = { clean: "#2e9e5b", alert: "#e5702a" };

const panelsByNode = new WeakMap();
// A deferred result is produced during sampling, after its node has executed. It is stored by workflow id until that
// workflow's tab is active.
const deferredResultsByWorkflowId = new Map();
const deferredResultsByTab = new WeakMap();

// `append` inserts strings as text nodes, so they are never parsed as HTML.
function createElement(tagName, style, ...children) {
  const element = document.createElement(tagName);
  element.style.cssText = style;
  element.append(...children);
  return element;
}

// `hiddenText` is in the DOM only while the button is expanded.
function createRevealButton(hiddenText, onResize) {
  const style =
    "font: inherit; color: inherit; padding: 0 6px; border: 0; border-radius: 4px; cursor: pointer; " +
    "background: #8884; text-align: left; unicode-bidi: isolate";
  const button = createElement("button", style, "show");
  button.ariaExpanded = "false";
  button.onclick = () => {
    const isExpanded = button.ariaExpanded === "false";
    button.ariaExpanded = String(isExpanded);
    button.textContent = isExpanded ? hiddenText : "show";
    onResize();
  };
  return button;
}

function createTableRow(cellTexts, rowIndex) {
  const tagName = rowIndex === 0 ? "th" : "td";
  const cells = cellTexts.map((text, columnIndex) =>
    createElement(tagName, `padding: 0 4px; text-align: ${columnIndex === 0 ? "left" : "right"}`, text),
  );
  return createElement("tr", "", ...cells);
}

function createChartLink(fileReference, onResize) {
  const url = api.apiURL(`/view?${new URLSearchParams(fileReference)}`);
  const image = createElement("img", `width: 100%; display: block; margin-top: ${CHART_MARGIN}px; border-radius: 4px`);
  image.src = url;
  image.alt = "Chart";
  image.onload = onResize;
  const anchor = createElement("a", "display: block", image);
  anchor.href = url;
  anchor.target = "_blank";
  return anchor;
}

function renderResultLine({ text, tone, hidden: hiddenText, table, chart }, onResize) {
  if (table) return createElement("table", "width: 100%; border-collapse: collapse", ...table.map(createTableRow));
  if (chart) return createChartLink(chart, onResize);
  const style = `border-left: 3px solid ${TONE_COLORS[tone] ?? "transparent"}; padding-left: 6px`;
  const element = createElement("div", style, text);
  if (hiddenText) element.append(" ", createRevealButton(hiddenText, onResize));
  return element;
}

// A panel that is off screen or in a closed subgraph has no layout size, so the height cannot be measured.
function estimatePanelHeight(panel, width) {
  let height = VERTICAL_PADDING;
  for (const child of panel.children) {
    const image = child.querySelector("img");
    if (image) {
      height += CHART_MARGIN + (width * image.naturalHeight) / (image.naturalWidth || 1);
    } else {
      const lineCount = child.rows?.length ?? Math.ceil((MEAN_CHARACTER_WIDTH * child.textContent.length) / width);
      height += LINE_HEIGHT * lineCount;
    }
  }
  return Math.min(height, MAX_PANEL_HEIGHT);
}

function addPanel(node) {
  const style =
    `font: 12px/${LINE_HEIGHT}px sans-serif; color: var(--input-text); ` +
    `overflow: auto; overflow-wrap: anywhere; max-height: ${MAX_PANEL_HEIGHT}px`;
  const panel = createElement("div", style);
  panel.className = "safeguard-results";
  const getHeight = () => estimatePanelHeight(panel, node.size[0] - HORIZONTAL_PADDING);
  const options = { serialize: false, getMinHeight: getHeight, getMaxHeight: getHeight };
  const widget = node.addDOMWidget("results", "safeguard_results", panel, options);
  widget.serialize = false;
  panelsByNode.set(node, panel);
  return panel;
}

function showSummary(node, output) {
  if (!output?.summary) return;
  const panel = panelsByNode.get(node) ?? addPanel(node);
  const resizeNode = () => {
    const width = Math.max(node.size[0], panel.querySelector("table, img") ? MIN_WIDTH_WITH_CHART : 0);
    node.setSize([width, node.size[1]]);
    // `computeSize` excludes the node's preview images until the front end has loaded them.
    const previewHeight = output.images && !node.imgs?.length ? RESERVED_PREVIEW_HEIGHT : 0;
    node.setSize([width, Math.max(node.size[1], node.computeSize()[1] + previewHeight)]);
    node.setDirtyCanvas(true, true);
  };
  panel.replaceChildren(...output.summary.map((line) => renderResultLine(line, resizeNode)));
  resizeNode();
}

function isSafeguardNode(node) {
  return node?.constructor.nodeData?.category?.split("/")[0] === NODE_CATEGORY;
}

// `executionId` joins the ids of the enclosing subgraph instances and of the node with ":".
function findNodeByExecutionId(executionId) {
  let graph = app.rootGraph;
  let node;
  for (const id of executionId.split(":")) {
    node = graph?.getNodeById(id);
    graph = node?.subgraph;
  }
  return node;
}

function showDeferredResults() {
  const tab = app.extensionManager.workflow.activeWorkflow;
  const workflowId = app.rootGraph.id;
  // While a tab is loading, `app.rootGraph` is still the previous tab's graph.
  if (tab?.activeState?.id !== workflowId) return;
  if (deferredResultsByWorkflowId.has(workflowId)) {
    deferredResultsByTab.set(tab, deferredResultsByWorkflowId.get(workflowId));
    deferredResultsByWorkflowId.delete(workflowId);
  }
  for (const [executionId, summary] of Object.entries(deferredResultsByTab.get(tab) ?? {})) {
    const node = findNodeByExecutionId(executionId);
    if (isSafeguardNode(node)) showSummary(node, { summary });
  }
}

// Deferred results have a separate route, because the front end accepts no node output after a run has ended.
async function fetchDeferredResults({ detail: { prompt_id: promptId } }) {
  const response = await api.fetchApi(`/safeguard/results/${encodeURIComponent(promptId)}`);
  if (!response.ok) return;
  const { workflow: workflowId, nodes: summariesById } = await response.json();
  deferredResultsByWorkflowId.set(workflowId, summariesById);
  showDeferredResults();
}

app.registerExtension({
  name: "safeguard.results",
  setup() {
    api.addEventListener("execution_success", fetchDeferredResults);
    api.addEventListener("execution_error", fetchDeferredResults);
  },
  nodeCreated(node) {
    if (!isSafeguardNode(node)) return;
    const originalOnExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      originalOnExecuted?.call(this, output);
      showSummary(this, output);
      if (output?.stopped) {
        const detail = `${output.stopped.join(" ")} No node downstream of the images of "${this.title}" was run.`;
        app.extensionManager.toast.add({ severity: "warn", summary: "Run stopped", detail });
      }
    };
  },
  // Called after an undo, a tab change, or opening a job from the history.
  onNodeOutputsUpdated(outputs) {
    for (const [locator, output] of Object.entries(outputs)) {
      const [nodeId, subgraphId] = locator.split(":").reverse();
      const graph = subgraphId ? app.rootGraph.subgraphs.get(subgraphId) : app.rootGraph;
      const node = graph?.getNodeById(nodeId);
      if (isSafeguardNode(node)) showSummary(node, output);
    }
    showDeferredResults();
  },
});
