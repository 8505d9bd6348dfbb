"""The attention of other CPU runtimes. Each is an optional install, imported by its section."""

import os
import sys

from benchmarks.vllm_speed import ENVIRONMENT

# All three report usage unless they are told before they load. OpenVINO has no variable for it.
os.environ.update(ENVIRONMENT, ORT_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None
