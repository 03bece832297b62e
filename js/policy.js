// Shows the reason in a toast when a server's policy stops a run. ComfyUI shows it only inside a stack trace.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const POLICY_NODE_TYPE = "SafeguardPolicyPicture";
const POLICY_MESSAGE_PREFIX = "This server's safety policy";

function showPolicyError({ detail: { node_type: nodeType, exception_message: message } }) {
  if (nodeType === POLICY_NODE_TYPE || message?.startsWith(POLICY_MESSAGE_PREFIX)) {
    app.extensionManager.toast.add({ severity: "warn", summary: "Safety policy", detail: message });
  }
}

app.registerExtension({
  name: "safeguard.policy",
  setup() {
    api.addEventListener("execution_error", showPolicyError);
  },
});
