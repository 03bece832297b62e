"""The demo model's files."""

from pathlib import Path

from ..models.weights import create_hub_download

WEIGHTS_PATH = Path(__file__).with_name("safeguard_demo.safetensors")
DEMO_STEERING_PATH = WEIGHTS_PATH.with_name("safeguard_demo_steering.safetensors")
DEMO_LORA_PATH = WEIGHTS_PATH.with_name("safeguard_demo_lora.safetensors")
GRAPH_PATH = WEIGHTS_PATH.with_name("plain.api.json")

T5_DIRECTORY_NAME = "t5-base"
T5_FILENAME = "t5-base.safetensors"
T5_DOWNLOAD = create_hub_download(
    "google-t5/t5-base",
    "a9723ea7f1b39c1eae772870f3b547bf6ef7e6c1",
    "model.safetensors",
    "a90903540cc02cbeb7ff9f823f1a80eb778c7e22426a0e620b01c77a5ec8f5b4",
    local_name=T5_FILENAME,
)
