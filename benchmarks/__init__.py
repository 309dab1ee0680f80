"""Commands that measure mmrt. See docs/performance.md."""

import os
import sys

# The peers report their use over the network unless they are told not to, before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
